package analysis

import (
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// TopOptions are the choices for [Top].
type TopOptions struct {
	// Device is an ordinal, or nil for the one that failed, or else the busiest.
	Device *int
	At     When     // AtNow if empty
	By     Grouping // if empty, BySite, or ByStack with WholeStacks
	// N is the most holders to list, or 0 for all.
	N int
	// Skip names more code as framework: the frames whose file or function contains one of these.
	Skip []string
	// WholeStacks has the text show every frame of a group that goes by stack.
	WholeStacks bool
}

// Top ranks those who hold a device's memory. It returns [ErrLacks] if the snapshot does not have the moment.
//
// A block's site is the frame of its stack that is the user's. A file does not say whose a frame is, so that is
// judged by its path and name. The site is the innermost frame of the first kind that the stack has:
//
//  1. The user's Python or Go, notebook cells included.
//  2. An installed library other than PyTorch: site-packages, dist-packages, Go's module cache or vendor.
//  3. Generated code, such as Inductor's.
//  4. PyTorch's Python, or segalloc's own packages.
//  5. An autograd node, as on a backward thread.
//  6. C++ that is not PyTorch's.
//  7. An ATen operator, of which the outermost is taken.
//  8. The standard library, launchers, and the frames that [TopOptions.Skip] names.
//
// So a library that was installed with pip install -e looks like the user's code, unless Skip names it. A program
// that is installed in site-packages looks like a library, and [ByStack] then shows its frames.
func Top(snap *snapshot.Snapshot, o TopOptions) (*Ranking, error) {
	return analysis.Top(snap, analysis.TopOptions(o))
}

// Ranking is the result of [Top]: the totals at one moment, and the Holders, the largest first.
type Ranking = analysis.Ranking

// Holder is an Owner and its Amount.
type Holder = analysis.Holder

// Owner is what a group of blocks has in common: a Name, and a Site, Stack, Label or BlockSize.
type Owner = analysis.Owner

// Amount is a number of Bytes and Blocks.
type Amount = analysis.Amount

// Call is a frame of a stack.
type Call = analysis.Call

// Phase is the Peak of one phase over the whole trace.
type Phase = analysis.Phase

// When is a moment of a recording: one of the named ones, or that of [AtEvent]. All but AtNow need a trace.
type When = analysis.When

// The named moments.
const (
	AtNow     = analysis.AtNow     // when the snapshot was taken
	AtPeak    = analysis.AtPeak    // when the most bytes were allocated
	AtFailure = analysis.AtFailure // when a request last ran out of memory
)

// AtEvent returns the moment after the first n events of a device's trace. With 0 it is the start of the trace.
func AtEvent(n int) When { return analysis.AtEvent(n) }

// Grouping is what the blocks that are summed together have in common.
// If no block has the stack or label that a grouping needs, the report goes by label or size, and says so.
type Grouping = analysis.Grouping

const (
	// BySite groups by the frame that is the user's, as [Top] describes. A block without a stack goes by its label.
	BySite = analysis.BySite
	// ByStack groups by all the frames. A block without a stack goes by its label.
	ByStack = analysis.ByStack
	// ByFile groups by the file of the site.
	ByFile = analysis.ByFile
	// ByLabel groups by the block's label.
	ByLabel = analysis.ByLabel
	// BySize groups by the block's size.
	BySize = analysis.BySize

	// ByModule groups by the innermost nn.Module whose forward method was running. A snapshot has no class names, so the name
	// is the module's file and the line that called it; a profiler's trace gives the class. Parameters and gradients are in no module.
	ByModule = analysis.ByModule

	// ByPhase groups by the record_function ranges that were open at the allocation, up to four deep and without
	// ProfilerStep#N. Outside them, the phase is the forward pass, backward pass or optimizer step that is inferred.
	ByPhase = analysis.ByPhase

	// ByCategory groups by what a block holds:
	//
	//   - parameters: made, moved or loaded by a module or by FSDP, or long-lived and of a gradient's size. Buffers count too.
	//   - probably parameters: without a stack or a gradient, there before the model ran, and never freed, as a cache would be too.
	//   - gradients: left behind by a backward pass, or freed by zero_grad.
	//   - optimizer state: left behind by an optimizer, or further long-lived blocks of the parameters' sizes.
	//   - activations: freed by a later backward pass, or recomputed in one. If none follows, what is live when the forward pass ends.
	//   - temporaries: freed in the pass that made them, or before the next backward pass. The gradients of activations are here.
	//   - outputs: made by a forward pass and kept beyond the backward pass.
	//   - KV cache, communication buffers and cuBLAS workspaces: known by their stacks, and a workspace also by its size.
	//   - other tensors: made by the user's code outside the passes, such as batches and metrics.
	//   - rounding by the allocator: the bytes of all those blocks beyond what was asked for.
	//
	// A raw memory timeline of PyTorch's profiler records the categories. For any other file they are inferred
	// from stacks, annotations, sizes and the order of frees, most surely if the recording began before the model was made.
	// A block has one category for its whole life. These cannot be told:
	//
	//   - Without stacks, the parameters that FSDP gathers count as activations.
	//   - Blocks that have no stack are matched by size. So frozen layers, an averaged copy of the model
	//     or DDP's buckets may count as optimizer state, or stay unknown.
	//   - With gradient_as_bucket_view=True, DDP's buckets count as gradients even while .grad is None.
	//   - A tied weight's partial gradient counts as a gradient before it reaches .grad.
	//   - A profiler's trace has one sum for the older memory that it never frees, which includes parameters and optimizer state.
	//   - Without a trace, temporaries count as activations.
	ByCategory = analysis.ByCategory
)

// Package category tells what the blocks of a PyTorch program hold: parameters, gradients,
// optimizer state, activations or temporaries.
//
// Only the profiler's memory timeline records that. For any other file it is inferred in three stages:
//
//  1. The trace is divided into forward passes, backward passes and optimizer steps, by its stacks and
//     annotations (clues.go, passes.go). Without either, a backward pass shows in the order of its frees (unwinding.go).
//  2. A block is judged by its stack, by the pass that made it and by the pass that freed it (lifetimes.go).
//     What a backward pass frees is an activation, and what it leaves behind is a gradient.
//  3. The long-lived blocks that remain, such as those older than the recording, are matched by size (sizes.go).
//     A trained tensor has a gradient of its own size, and so has each part of its optimizer state.
//
// A block has one category for its whole life. One that no rule explains is [Unknown].
package category

import (
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Category is what a block holds.
type Category string

// The categories.
const (
	Unknown        Category = ""
	Parameters     Category = "parameters" // These include a module's buffers.
	Gradients      Category = "gradients"  // These are the gradients of parameters. Those of activations are temporaries.
	OptimizerState Category = "optimizer state"
	// Activations are saved for a backward pass. If none follows, they are what is live when the forward pass ends.
	Activations Category = "activations"
	// Temporaries are freed within the pass that made them, or else before the next backward pass.
	Temporaries Category = "temporaries"
	// Outputs come from a forward pass, and the program keeps them beyond the backward pass.
	Outputs       Category = "outputs"
	KVCache       Category = "KV cache"
	Communication Category = "communication buffers" // These are DDP's buckets and the buffers of FSDP's collectives.
	Workspaces    Category = "cuBLAS workspaces"
	// ProbablyParameters were there before the model ran and are never freed, but have neither a stack nor a gradient.
	ProbablyParameters Category = "probably parameters"
	// Other tensors are the program's own, such as its batches and its metrics.
	Other Category = "other tensors"

	// Only a file that records its categories has these two.
	Inputs         Category = "inputs"
	AutogradDetail Category = "autograd detail"
)

// recorded has the categories by the labels that PyTorch's profiler gives them.
var recorded = map[string]Category{
	"PARAMETER": Parameters, "GRADIENT": Gradients, "OPTIMIZER_STATE": OptimizerState, "ACTIVATION": Activations,
	"TEMPORARY": Temporaries, "INPUT": Inputs, "AUTOGRAD_DETAIL": AutogradDetail,
}

// Basis is what the categories of a timeline rest on.
type Basis uint8

// The bases, from the weakest to the surest.
const (
	Nothing    Basis = iota // The file shows no sign of a PyTorch program.
	StacksOnly              // There is no trace, so that lifetimes are not known.
	NoBackward              // The trace has no backward pass.
	Order                   // The backward passes were found by the order of the frees alone.
	Passes                  // Stacks or annotations show the backward passes.
	Recorded                // The file has the categories.
)

// Table has the category of each block of a timeline.
type Table struct {
	Basis Basis

	categories map[*timeline.Block]Category
	passes     passes
}

// New sorts the blocks of t into categories.
func New(t *timeline.Timeline) *Table {
	table := &Table{categories: make(map[*timeline.Block]Category, len(t.Blocks))}
	for i := range t.Blocks {
		if category, ok := recorded[t.Blocks[i].Label]; ok {
			table.categories[&t.Blocks[i]] = category
		}
	}
	// A program may label a few blocks of a snapshot with the same words, which says nothing of its other blocks.
	if t.Source == snapshot.MemoryTimeline || len(table.categories) > len(t.Blocks)/2 {
		table.Basis = Recorded
		return table
	}
	reader := newClueReader(t)
	table.passes, table.Basis = findPasses(t, reader)
	if table.Basis == Nothing {
		return table
	}
	judge := newJudge(t, reader, table.passes)
	for i := range t.Blocks {
		b := &t.Blocks[i]
		if table.categories[b] == Unknown {
			table.categories[b] = judge.category(b)
		}
	}
	judge.revise(table.categories)
	// Any program may free its blocks in reverse order. If it is not known to be PyTorch's, a model must show too.
	if table.Basis == Order && t.Source.Allocator() != snapshot.PyTorch && table.count(Parameters) < leastParameters {
		return &Table{Basis: Nothing}
	}
	return table
}

// leastParameters is how many tensors make a model, where only their sizes show one.
const leastParameters = 4

func (t *Table) count(category Category) (n int) {
	for _, c := range t.categories {
		if c == category {
			n++
		}
	}
	return n
}

// Of returns the category of a block of the timeline.
func (t *Table) Of(b *timeline.Block) Category { return t.categories[b] }

// PassAt returns the kind of pass that the event before a moment is part of.
func (t *Table) PassAt(m timeline.Moment) Kind { return t.passes.at(m).kind }

package category_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/category"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// stack makes a stack of Python's main thread from frames such as "file.py:function", the innermost first.
func stack(frames ...string) *trace.Stack {
	var all []trace.Frame
	for _, frame := range append(frames, "train.py:<module>") {
		colon := strings.LastIndex(frame, ":")
		all = append(all, trace.Frame{File: frame[:colon], Function: frame[colon+1:], Line: 1})
	}
	return trace.NewStack(all...)
}

var (
	inMain      = stack()
	inTo        = stack("site-packages/torch/nn/modules/module.py:convert", "site-packages/torch/nn/modules/module.py:_apply")
	inForward   = stack("model.py:forward")
	inBackward  = stack("site-packages/torch/autograd/__init__.py:backward")
	inOptimizer = stack("mine.py:step", `C:\env\Lib\site-packages\torch\optim\optimizer.py:wrapper`)
	inZeroGrad  = stack("site-packages/torch/optim/optimizer.py:zero_grad")
	// Autograd's thread has no Python frames.
	onAutogradThread *trace.Stack
)

// program writes a snapshot of blocks that have names.
type program struct {
	source snapshot.Source
	events []trace.Event
	blocks map[string]snapshot.Block
	live   map[string]bool
}

func newProgram() *program {
	return &program{blocks: map[string]snapshot.Block{}, live: map[string]bool{}}
}

// older adds blocks that were there before the recording.
func (p *program) older(size device.Size, names ...string) {
	for _, name := range names {
		addr := device.Ptr(len(p.blocks)+1) << 32
		p.blocks[name] = snapshot.Block{Addr: addr, Size: size.RoundUp(512), Requested: size, State: snapshot.Allocated}
		p.live[name] = true
	}
}

func (p *program) alloc(s *trace.Stack, size device.Size, names ...string) {
	for _, name := range names {
		p.older(size, name)
		b := p.blocks[name]
		b.Stack = s
		p.blocks[name] = b
		p.events = append(p.events, trace.Event{Action: trace.Alloc, Addr: b.Addr, Size: size, Stack: s})
	}
}

func (p *program) free(s *trace.Stack, names ...string) {
	for _, name := range names {
		delete(p.live, name)
		for _, action := range []trace.Action{trace.FreeRequested, trace.FreeCompleted} {
			p.events = append(p.events, trace.Event{Action: action, Addr: p.blocks[name].Addr, Size: p.blocks[name].Requested, Stack: s})
		}
	}
}

func (p *program) fail(s *trace.Stack) {
	p.events = append(p.events, trace.Event{Action: trace.OOM, Size: device.GiB, Stack: s})
}

// backward runs a backward pass, with what autograd's thread does in its midst.
func (p *program) backward(work func()) {
	root := fmt.Sprint("root ", len(p.events))
	p.alloc(inBackward, 4, root)
	work()
	p.free(inBackward, root)
}

func (p *program) timeline() *timeline.Timeline {
	snap := &snapshot.Snapshot{Source: p.source, Traces: []snapshot.Trace{{Events: p.events}}}
	for name := range p.live {
		b := p.blocks[name]
		snap.Segments = append(snap.Segments, snapshot.Segment{Addr: b.Addr, Size: b.Size, Blocks: []snapshot.Block{b}})
	}
	return timeline.New(snap, 0)
}

type want map[string]category.Category

func (p *program) check(t *testing.T, wanted want) {
	t.Helper()
	line := p.timeline()
	table := category.New(line)
	got := want{}
	for name := range wanted {
		for i := range line.Blocks {
			if line.Blocks[i].Addr == p.blocks[name].Addr {
				got[name] = table.Of(&line.Blocks[i])
			}
		}
	}
	assert.Equal(t, wanted, got)
}

const (
	weight     = 3 * device.MiB
	activation = 5 * device.MiB
)

func TestOneStep(t *testing.T) {
	p := newProgram()
	p.alloc(inTo, weight, "weight")
	p.alloc(inMain, 7*device.MiB, "data set")
	p.alloc(inForward, activation, "scratch", "saved", "logits")
	p.free(inForward, "scratch")
	p.alloc(inMain, 4096, "metric")
	p.backward(func() {
		p.alloc(onAutogradThread, activation, "gradient of saved")
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "gradient of saved", "saved")
	})
	p.alloc(inOptimizer, weight, "moment", "denominator")
	p.free(inOptimizer, "denominator")
	p.free(inZeroGrad, "gradient")
	p.check(t, want{
		"weight": category.Parameters, "data set": category.Other, "scratch": category.Temporaries, "saved": category.Activations,
		"logits": category.Outputs, "metric": category.Other, "gradient of saved": category.Temporaries, "gradient": category.Gradients,
		"moment": category.OptimizerState, "denominator": category.Temporaries,
	})
}

func TestAnOptimizerThatReplacesOlderTensors(t *testing.T) {
	p := newProgram()
	p.older(weight, "weight", "old mean", "old variance")
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.alloc(inOptimizer, weight, "mean", "variance")
	p.free(inOptimizer, "old mean", "old variance")
	p.check(t, want{
		"weight": category.Parameters, "old mean": category.OptimizerState, "old variance": category.OptimizerState,
		"mean": category.OptimizerState, "variance": category.OptimizerState,
	})
}

func TestAnOptimizerThatReplacesParameters(t *testing.T) {
	p := newProgram()
	p.alloc(inTo, weight, "old weight")
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.alloc(inOptimizer, weight, "momentum", "weight")
	p.free(inOptimizer, "old weight")
	p.check(t, want{"old weight": category.Parameters, "weight": category.Parameters, "momentum": category.OptimizerState})
}

func TestOlderMasterWeightsAndMomentsOfTwiceTheSize(t *testing.T) {
	p := newProgram()
	p.older(weight, "weight")
	p.older(2*weight, "master", "mean", "variance")
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.check(t, want{
		"weight": category.Parameters, "master": category.OptimizerState, "mean": category.OptimizerState, "variance": category.OptimizerState,
	})
}

// The gradient of the input is larger than all of the adapter's, and must not hide their sizes.
func TestAnAdapterOnAnOlderFrozenModel(t *testing.T) {
	p := newProgram()
	p.older(40*device.MiB, "frozen 1", "frozen 2")
	var gradients []string
	for i := range 8 {
		p.older(8192, fmt.Sprint("adapter ", i))
		gradients = append(gradients, fmt.Sprint("gradient ", i))
	}
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, 8192, gradients...)
		p.alloc(onAutogradThread, activation, "gradient of the input")
		p.free(onAutogradThread, "saved")
	})
	p.check(t, want{"frozen 1": category.ProbablyParameters, "frozen 2": category.ProbablyParameters, "adapter 3": category.Parameters})
}

func TestAProfilersSumOfOlderMemoryIsNotCalledParameters(t *testing.T) {
	p := newProgram()
	p.source = snapshot.Profiler
	p.older(3*weight, "parameters and state")
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.check(t, want{"parameters and state": category.Unknown, "gradient": category.Gradients})
}

func TestAFailureInTheForwardPassAndARetry(t *testing.T) {
	p := newProgram()
	p.alloc(inTo, weight, "weight")
	p.alloc(inForward, 2*activation, "too large")
	p.fail(inForward)
	p.free(inMain, "too large")
	p.alloc(inForward, activation, "saved")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.check(t, want{"too large": category.Activations, "saved": category.Activations})
}

func TestARetainedGraph(t *testing.T) {
	p := newProgram()
	p.alloc(inForward, activation, "first", "second", "third")
	p.backward(func() { p.alloc(onAutogradThread, weight, "gradient") })
	p.check(t, want{"first": category.Activations, "third": category.Activations})
}

func TestAHookDoesNotEndABackwardPass(t *testing.T) {
	p := newProgram()
	p.alloc(inForward, activation, "first", "second")
	p.backward(func() {
		p.alloc(onAutogradThread, activation, "gradient of second")
		p.alloc(trace.NewStack(trace.Frame{File: "hooks.py", Function: "log_norm", Line: 3}), 2048, "norm")
		p.free(onAutogradThread, "norm", "second")
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "gradient of second", "first")
	})
	p.check(t, want{"gradient of second": category.Temporaries, "gradient": category.Gradients, "first": category.Activations})
}

// Lightning runs the forward and backward passes in a closure that the optimizer calls.
func TestPassesInsideTheOptimizersClosure(t *testing.T) {
	const step = "site-packages/torch/optim/adam.py:step"
	p := newProgram()
	p.alloc(stack("model.py:training_step", "loop.py:closure", step), activation, "saved", "kept")
	p.backward(func() {
		p.alloc(onAutogradThread, weight, "gradient")
		p.free(onAutogradThread, "saved")
	})
	p.alloc(stack(step), weight, "moment")
	p.check(t, want{"saved": category.Activations, "kept": category.Outputs, "moment": category.OptimizerState})
}

func TestInference(t *testing.T) {
	p := newProgram()
	p.alloc(stack("site-packages/transformers/modeling_utils.py:from_pretrained"), weight, "weight")
	p.alloc(inForward, activation, "hidden")
	p.alloc(stack("site-packages/transformers/cache_utils.py:update", "model.py:forward"), activation, "keys")
	p.free(inForward, "hidden")
	p.alloc(inForward, activation, "logits")
	p.check(t, want{"weight": category.Parameters, "hidden": category.Temporaries, "keys": category.KVCache, "logits": category.Activations})
}

func TestAProgramThatIsNotPyTorchsHasNoCategories(t *testing.T) {
	p := newProgram()
	p.source = snapshot.RMM
	p.alloc(nil, weight, "column", "index")
	// These nested scopes free their blocks in the order of a backward pass.
	p.alloc(nil, activation, "0", "1", "2", "3")
	p.alloc(nil, 4, "count")
	for i := 3; i >= 0; i-- {
		p.alloc(nil, 4096, fmt.Sprint("result ", i))
		p.free(nil, fmt.Sprint(i))
	}
	p.free(nil, "count", "index")
	p.check(t, want{"column": category.Unknown, "index": category.Unknown, "2": category.Unknown})
	assert.Equal(t, category.Nothing, category.New(p.timeline()).Basis)
}

func TestRecordedCategoriesAreNotSecondGuessed(t *testing.T) {
	p := newProgram()
	p.source = snapshot.MemoryTimeline
	p.alloc(inForward, weight, "labelled", "unlabelled", "also unlabelled")
	p.events[0].Label = "OPTIMIZER_STATE"
	p.check(t, want{"labelled": category.OptimizerState, "unlabelled": category.Unknown})
	assert.Equal(t, category.Recorded, category.New(p.timeline()).Basis)
}

// Traces of no real program, with gaps and failures anywhere, must give the same answer each time and no panic.
func TestRandomTraces(t *testing.T) {
	stacks := []*trace.Stack{inMain, inTo, inForward, inBackward, inOptimizer, inZeroGrad, onAutogradThread}
	sizes := []device.Size{4, 4, 512, device.MiB, weight, 2 * weight, 32 * device.MiB}
	for seed := range uint64(400) {
		random := rand.New(rand.NewPCG(seed, 0))
		choices := stacks[random.IntN(len(stacks)):]
		p := newProgram()
		for i := range random.IntN(80) {
			s := choices[random.IntN(len(choices))]
			switch action := random.IntN(20); {
			case action == 0:
				p.fail(s)
			case action < 4:
				p.older(sizes[random.IntN(len(sizes))], fmt.Sprint(i))
			case action < 12:
				p.alloc(s, sizes[random.IntN(len(sizes))], fmt.Sprint(i))
			default:
				p.free(s, fmt.Sprint(random.IntN(i+1)))
			}
		}
		line := p.timeline()
		first, second := category.New(line), category.New(line)
		for i := range line.Blocks {
			require.Equal(t, first.Of(&line.Blocks[i]), second.Of(&line.Blocks[i]), "seed %d", seed)
		}
	}
}

func BenchmarkMillionEvents(b *testing.B) {
	const layers = 100
	p := newProgram()
	for step := 0; len(p.events) < 1_000_000; step++ {
		name := func(what string, layer int) string { return fmt.Sprint(what, step, " ", layer) }
		for layer := range layers {
			p.alloc(inForward, activation, name("saved", layer))
		}
		p.backward(func() {
			for layer := layers - 1; layer >= 0; layer-- {
				p.alloc(onAutogradThread, weight, name("gradient", layer))
				p.free(onAutogradThread, name("saved", layer))
			}
		})
		for layer := range layers {
			p.free(inZeroGrad, name("gradient", layer))
		}
	}
	line := p.timeline()
	for b.Loop() {
		category.New(line)
	}
}

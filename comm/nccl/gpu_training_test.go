//go:build gpu

package nccl

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/gputest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// The model is a transformer of 417 million parameters: float32 weights, gradients and Adam
// state, and 16-bit activations. Each step has a batch of 8, and a length of its own.
const (
	layers, width, vocabulary = 12, 1536, 50304
	batch, shortest, longest  = 8, 128, 1024
)

// sharedRate is about the most teraflops that each of two ranks could get from one H200.
const sharedRate = 350

// regime is how a run computes and communicates.
type regime struct {
	// A matrix product is a read of its input, a write of its output, and the time that its
	// arithmetic would take at this rate.
	teraflops float64
	// NCCL copies in an all-reduce in place. An all-gather uses the registrations, and so has to set them up.
	collective comm.Kind
}

// trainer is one rank of data-parallel training. Every read checks the whole
// tensor, so memory that is reused or unmapped too early shows.
type trainer struct {
	*checker
	regime
	comm         *comm.Comm
	last         *comm.Work
	tags         byte
	live, peak   device.Size
	weights      []tensor
	moments      [][2]tensor
	gradientTags byte
	gathered     map[device.Ptr]int // all-gathers, by the address of their result
	spanning     int                // gradients that have spanned pages
}

// write reads the inputs, and writes a new tensor.
func (t *trainer) write(size device.Size, tag byte, flops float64, inputs ...tensor) tensor {
	out := tensor{t.Alloc(size), tag}
	t.live += size
	t.peak = max(t.peak, t.live)
	var last tensor
	for i, in := range inputs {
		if last = in; i < len(inputs)-1 {
			t.run(in, tensor{}, 0)
		}
	}
	t.run(last, out, time.Duration(flops/t.teraflops/1e3))
	return out
}

func (t *trainer) op(size device.Size, flops float64, inputs ...tensor) tensor {
	t.tags++
	return t.write(size, t.tags, flops, inputs...)
}

func (t *trainer) drop(tensors ...tensor) {
	for _, x := range tensors {
		t.Free(x.Block)
		t.live -= x.Size()
	}
}

// gradient computes one, and starts its collective.
func (t *trainer) gradient(weight tensor, flops float64, inputs ...tensor) tensor {
	t.gradientTags = (t.gradientTags + 1) % 120
	g := t.write(weight.Size(), t.gradientTags+byte(t.Index), flops, inputs...)
	if _, err := t.Mem.SegmentOf(g.Block); errors.Is(err, alloc.ErrSpans) {
		t.spanning++
	}
	if t.collective == comm.AllGather {
		t.gathered[g.Ptr()]++
		share := g.Size() / worldSize
		mine, err := g.Slice(share*device.Size(t.Index), share)
		require.NoError(t, err)
		g.tag = t.gradientTags + 128
		t.run(tensor{}, tensor{mine, g.tag}, 0)
		t.last, err = t.comm.AllGather(t.Context(), mine, g.Block, t.Stream)
		require.NoError(t, err)
		return g
	}
	var err error
	t.last, err = t.comm.AllReduce(t.Context(), g.Block, g.Block, comm.Int32, comm.Sum, t.Stream)
	require.NoError(t, err)
	return tensor{g.Block, 2*t.gradientTags + 1}
}

func (t *trainer) step(tokens device.Size) {
	hidden := 2 * tokens * width
	flops := func(weight tensor) float64 { return 2 * float64(tokens) * float64(weight.Size()/4) }
	attention := 4 * float64(tokens) * float64(tokens/batch) * width
	head := t.weights[2*layers]

	var saved [][]tensor
	x := t.op(hidden, 0)
	for l := range layers {
		attend, feed := t.weights[2*l], t.weights[2*l+1]
		normed := t.op(hidden, 0, x)
		statistics := t.op(16*tokens, 0)
		qkv := t.op(3*hidden, flops(attend), normed)
		mixed := t.op(hidden, attention, qkv)
		projected := t.op(hidden, 0, mixed)
		middle := t.op(hidden, 0, projected)
		t.drop(projected)
		wide := t.op(4*hidden, flops(feed), middle)
		active := t.op(4*hidden, 0, wide)
		saved = append(saved, []tensor{x, normed, statistics, qkv, mixed, middle, wide, active})
		x = t.op(hidden, 0, active)
	}
	logits := t.op(2*tokens*vocabulary, flops(head), x)
	exact := t.op(4*tokens*vocabulary, 0, logits)
	t.drop(logits)
	dLogits := t.op(2*tokens*vocabulary, 0, exact)
	t.drop(exact)

	gradients := make([]tensor, len(t.weights))
	dx := t.op(hidden, flops(head), dLogits)
	gradients[2*layers] = t.gradient(head, flops(head), x)
	t.drop(dLogits, x)
	for l, s := range slices.Backward(saved) {
		attend, feed := t.weights[2*l], t.weights[2*l+1]
		dWide := t.op(4*hidden, flops(feed), dx, s[6])
		gradients[2*l+1] = t.gradient(feed, flops(feed), s[7], s[5])
		dMiddle := t.op(hidden, 0, dWide)
		t.drop(dx, dWide, s[7], s[6], s[5])
		dQKV := t.op(3*hidden, 2*attention, dMiddle, s[3], s[4])
		gradients[2*l] = t.gradient(attend, flops(attend), s[1])
		dx = t.op(hidden, flops(attend), dQKV, s[0], s[2])
		t.drop(dMiddle, dQKV)
		t.drop(s[:5]...)
	}
	t.drop(dx)

	require.NoError(t, t.last.Before(t.Stream))
	for i, w := range t.weights {
		if len(t.moments) == i { // Adam makes its state in the first step
			t.moments = append(t.moments, [2]tensor{t.op(w.Size(), 0), t.op(w.Size(), 0)})
		}
		update := t.op(w.Size(), 0, gradients[i], t.moments[i][0], t.moments[i][1], w)
		t.drop(update)
	}
	t.drop(gradients...)
}

// training is the outcome of a run.
type training struct {
	took                       time.Duration
	efficiency                 float64
	ahead                      int // steps that the host finished enqueueing before the GPU had finished the one before
	stats                      alloc.Stats
	takesSpans                 bool
	spanning, spans, spanPages int
}

// train runs steps from an empty cache and a new communicator.
func (r *rank) train(how regime, policy alloc.Policy, steps int) (result training) {
	require.NoError(r, r.Mem.Close())
	var err error
	r.Mem, err = segalloc.Open(segalloc.CUDA, r.Mem.Device().Info().Ordinal, alloc.WithPolicy(policy))
	require.NoError(r, err)
	r.Stream = r.newStream()
	t := &trainer{checker: r.newChecker(), regime: how, gathered: map[device.Ptr]int{}}
	var spans, spanPages atomic.Int64
	r.Mem.Hooks.Observe(func(e hooks.Event) {
		if e.Span > 0 && !e.Deregister {
			spans.Add(1)
			spanPages.Add(int64(e.Span))
		}
	})
	t.comm = r.create()
	logged := len(r.NCCLLog())
	first := t.op(4*device.MiB, 0) // NCCL connects at its first collective, whoever allocates
	t.drop(t.gradient(first, 0), first)
	require.NoError(r, t.last.Wait(r.Context()))
	r.Barrier()

	start := time.Now()
	for range layers {
		t.weights = append(t.weights, t.op(4*4*width*width, 0), t.op(4*8*width*width, 0))
	}
	t.weights = append(t.weights, t.op(4*vocabulary*width, 0))
	random := rand.New(rand.NewPCG(1, uint64(r.Index)))
	previous := friend.Of(r.Stream).Mark()
	for range steps {
		t.step(device.Size(batch * (shortest + random.IntN(longest-shortest+1))))
		current := friend.Of(r.Stream).Mark()
		if done, _ := previous.Done(); !done {
			result.ahead++
		}
		require.NoError(r, poll.Until(r.Context(), previous.Done))
		previous = current
	}
	assert.Zero(r, t.failures(), "wrong contents under %v", policy)
	result.took, result.stats = time.Since(start), r.Mem.Stats()
	result.efficiency = 100 * float64(t.peak) / float64(result.stats.ReservedBytes.All.Peak)
	result.takesSpans, result.spanning = t.comm.TakesSpans(), t.spanning
	result.spans, result.spanPages = int(spans.Load()), int(spanPages.Load())
	if r.Shared {
		t.checkZeroCopy(r.NCCLLog()[logged:])
	}

	t.expect(t.weights[0].Block, t.weights[0].tag+1, 0)
	assert.NotZero(r, t.failures(), "the check can fail")
	r.Barrier()
	require.NoError(r, t.comm.Close(r.Context()))
	r.Barrier()
	return result
}

// checkZeroCopy checks that NCCL has used the registration of each all-gather's own result.
func (t *trainer) checkZeroCopy(log string) {
	used := map[string]int{}
	for _, match := range regexp.MustCompile(fmt.Sprintf(`rank %d - IPC (?:reuse|register) buffer (0x[0-9a-f]+) `, t.Index)).FindAllStringSubmatch(log, -1) {
		used[match[1]]++
	}
	for ptr, count := range t.gathered {
		assert.GreaterOrEqual(t, used[ptr.String()], count, "all-gathers into %v with zero copy", ptr)
	}
	assert.NotContains(t, log, "failed to IPC register")
}

func (r *rank) newStream() *alloc.Stream {
	s, err := r.Mem.NewStream()
	require.NoError(r, err)
	return s
}

// The times are reported, not judged.
func TestGPUTraining(t *testing.T) {
	for _, how := range []regime{
		{sharedRate, comm.AllGather}, {sharedRate, comm.AllReduce}, {2 * sharedRate, comm.AllGather}, {2 * sharedRate, comm.AllReduce},
	} {
		t.Run(fmt.Sprint(how.collective, "-", how.teraflops), func(t *testing.T) {
			runPair(t, threads, func(r *rank) { r.compareTraining(how) })
		})
	}
}

// Ranks in processes of their own can take spans. They take turns on a GPU that they share, so the runs are longer.
func TestGPUTrainingInProcesses(t *testing.T) {
	runJob(t, gputest.Job{Layout: processes, Timeout: 8 * time.Minute}, func(r *rank) {
		if !r.Shared {
			r.Note("no training: the ranks pose as machines, and the gradients would take a second a step over loopback")
			return
		}
		r.compareTraining(regime{2 * sharedRate, comm.AllGather})
	})
}

func (r *rank) compareTraining(how regime) {
	const steps = 200
	keepContext, err := segalloc.Open(segalloc.CUDA, r.Mem.Device().Info().Ordinal)
	require.NoError(r, err)
	defer func() { assert.NoError(r, keepContext.Close()) }()
	r.train(how, alloc.Torch, 2) // loads the kernels
	for _, policy := range []alloc.Policy{alloc.Torch, alloc.Lean, alloc.Lean, alloc.Torch} {
		run := r.train(how, policy, steps)
		r.Note("%v: %d steps in %.3f s, efficiency %.1f%%, %d segments, %d reclaims, host ahead in %d steps",
			policy, steps, run.took.Seconds(), run.efficiency, run.stats.DeviceAllocs, run.stats.Reclaims, run.ahead)
		switch {
		case policy == alloc.Lean && run.takesSpans:
			r.Note("%d gradients spanned pages, in %d spans of %d pages in all", run.spanning, run.spans, run.spanPages)
			assert.GreaterOrEqual(r, run.efficiency, 95.0)
			assert.Positive(r, run.spanning)
		case policy == alloc.Lean:
			assert.GreaterOrEqual(r, run.efficiency, 80.0)
		case how.teraflops <= sharedRate: // beyond it, the host can barely keep up
			assert.Greater(r, run.ahead, steps/4, "the loop must outrun the GPU for this to mean anything")
		}
	}
}

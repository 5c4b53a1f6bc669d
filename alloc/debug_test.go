package alloc_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/trace"
)

// debugRig is an allocator in debug mode on real memory.
type debugRig struct {
	*alloc.Allocator
	t *testing.T
}

func newDebugRig(t *testing.T, options ...alloc.Option) debugRig {
	dev, err := host.Open(host.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev, append(options, alloc.WithDebug())...)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, a.Close())
		left, err := dev.Available()
		assert.NoError(t, err)
		assert.Equal(t, dev.Info().Capacity, left)
		assert.NoError(t, dev.Close())
	})
	return debugRig{a, t}
}

func (r debugRig) allocateHere(p *alloc.Pool, size device.Size) alloc.Block {
	b, err := p.Alloc(size, nil)
	require.NoError(r.t, err)
	return b
}

func (r debugRig) freeHere(b alloc.Block) error { return r.Free(b) }

func (r debugRig) stream() *alloc.Stream {
	s, err := r.NewStream()
	require.NoError(r.t, err)
	return s
}

func (r debugRig) pool(name string) *alloc.Pool {
	p, err := r.NewPool(name)
	require.NoError(r.t, err)
	return p
}

// scribble enqueues a write by address, as a kernel's is.
func (r debugRig) scribble(s *alloc.Stream, b alloc.Block, offset, n device.Size) {
	require.NoError(r.t, s.Raw().Upload(b.Ptr().Add(offset), make([]byte, n)))
}

func (r debugRig) stall(s *alloc.Stream) (release func()) {
	gate := make(chan struct{})
	require.NoError(r.t, s.Raw().(*host.Stream).Launch(func() error { <-gate; return nil }))
	release = sync.OnceFunc(func() { close(gate) })
	r.t.Cleanup(release)
	return release
}

// wantReport checks that err is this one report, on a block from allocateHere.
func (r debugRig) wantReport(err error, what alloc.Corruption, b alloc.Block, offset, n device.Size, freedBy string) {
	r.t.Helper()
	var got *alloc.CorruptionError
	require.ErrorIs(r.t, err, alloc.ErrCorrupt)
	require.ErrorAs(r.t, err, &got)
	assert.EqualError(r.t, err, got.Error())
	assert.Equal(r.t, []any{what, b.Ptr(), b.Size(), offset, n}, []any{got.What, got.Block.Ptr, got.Block.Size, got.Offset, got.Bytes})
	assert.Contains(r.t, got.Block.Frames[0].Function, "allocateHere")
	if freedBy == "" {
		assert.Empty(r.t, got.FreedAt)
	} else {
		assert.Contains(r.t, got.FreedAt[0].Function, freedBy)
	}
}

func TestFreeReportsAnOverrunOfOneByte(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newDebugRig(t, policy, alloc.WithPatience(alloc.DefaultTimeout))
		for _, size := range []device.Size{1, 511, 512, MiB, 2 * MiB} {
			b := r.allocateHere(r.DefaultPool(), size)
			r.scribble(r.DefaultStream(), b, 0, size)
			require.NoError(t, r.Free(b))

			b = r.allocateHere(r.DefaultPool(), size)
			r.scribble(r.DefaultStream(), b, 0, size+1)
			r.wantReport(r.freeHere(b), alloc.Overrun, b, size, 1, "freeHere")
			assert.ErrorIs(t, r.Free(b), alloc.ErrFreed)
			r.wantReport(r.Check(), alloc.Overrun, b, size, 1, "freeHere")
		}
	})
}

func TestAScopeFreesAllDespiteAnOverrun(t *testing.T) {
	r := newDebugRig(t, alloc.WithPatience(alloc.DefaultTimeout))
	sc := r.NewScope("")
	require.NoError(t, errOf(sc.Alloc(1, nil)))
	b := r.allocateHere(r.DefaultPool(), 1000)
	require.NoError(t, errors.Join(sc.Add(b), r.SetLabel(b, "logits")))
	r.scribble(r.DefaultStream(), b, 1500, 3)
	err := sc.Free()
	r.wantReport(err, alloc.Overrun, b, 1500, 3, "TestAScopeFreesAllDespiteAnOverrun")
	assert.Regexp(t, `(?s)^memory corruption: overrun in block 0x\w+ \(1000 B\) "logits": 3 B changed, from offset 1500`+
		`\nallocated at:\n\t\S+allocateHere \(\S+debug_test.go:\d+\).*\nfreed at:\n`, err.Error())
	assert.Zero(t, r.Stats().Allocation.All.Current)
	assert.Error(t, r.Check())
}

func TestAnOverrunOnASideStreamIsFoundWhenItsWorkEnds(t *testing.T) {
	r := newDebugRig(t)
	side := r.stream()
	b := r.allocateHere(r.DefaultPool(), KiB)
	release := r.stall(side)
	require.NoError(t, r.RecordStream(b, side))
	r.scribble(side, b, 0, KiB+1)
	require.NoError(t, r.freeHere(b))
	release()
	r.wantReport(r.Check(), alloc.Overrun, b, KiB, 1, "freeHere")
}

func TestAnOverrunOfALiveBlockIsReportedOnce(t *testing.T) {
	r := newDebugRig(t)
	for _, p := range []*alloc.Pool{r.DefaultPool(), r.pool("named"), r.HostPool()} {
		b, zeros := r.allocateHere(p, 100), r.allocateHere(r.DefaultPool(), 101)
		s := r.DefaultStream()
		require.NoError(t, errors.Join(s.Fill(zeros, 0), s.Raw().Copy(b.Ptr(), zeros.Ptr(), 101)))
		r.wantReport(r.Check(), alloc.Overrun, b, 100, 1, "")
		assert.NoError(t, errors.Join(r.Check(), r.Free(b), r.Free(zeros)))
	}
}

func TestGuardsSurviveAPause(t *testing.T) {
	r := newDebugRig(t)
	p := r.pool("p")
	b := r.allocateHere(p, 100)
	for _, contents := range []alloc.Contents{alloc.KeepContents, alloc.DiscardContents} {
		require.NoError(t, errors.Join(p.Pause(t.Context(), contents), r.Check(), p.Resume(t.Context()), r.Check()))
		r.scribble(r.DefaultStream(), b, 100, 1)
		r.wantReport(r.Check(), alloc.Overrun, b, 100, 1, "")
	}
	assert.NoError(t, r.Free(b))
}

func TestAFreeThatOutlastsAPauseIsNotChecked(t *testing.T) {
	r := newDebugRig(t)
	p, s := r.pool("p"), r.stream()
	b := r.allocateHere(p, 100)
	g, err := r.Capture(s, nil, func(*alloc.Graph) error { return s.Fill(b, 1) })
	require.NoError(t, err)
	require.NoError(t, errors.Join(r.Free(b), p.Pause(t.Context(), alloc.DiscardContents), g.Close()))
	assert.NoError(t, errors.Join(r.Check(), p.Resume(t.Context()), r.Check()))
	assert.Zero(t, p.Stats().Active.All.Current)
}

func TestAWriteAfterFreeIsFound(t *testing.T) {
	r := newDebugRig(t, alloc.WithPatience(alloc.DefaultTimeout))
	side := r.stream()
	b := r.allocateHere(r.DefaultPool(), 5*MiB)
	release := r.stall(side)
	r.scribble(side, b, 4*MiB+7, 2) // with no RecordStream
	require.NoError(t, r.freeHere(b))

	stale := make([]byte, 8)
	require.NoError(t, r.DefaultStream().Raw().Download(t.Context(), stale, b.Ptr()))
	assert.Equal(t, bytes.Repeat([]byte{0xff}, 8), stale, "a read after free gets NaNs")
	next := r.allocateHere(r.DefaultPool(), 5*MiB)
	assert.NotEqual(t, b.Ptr(), next.Ptr())
	release()
	r.wantReport(r.Check(), alloc.WriteAfterFree, b, 4*MiB+7, 2, "freeHere")
	assert.NoError(t, r.Free(next))
}

func TestCloseFindsAWriteToFreedPinnedMemory(t *testing.T) {
	r := newDebugRig(t)
	b := r.allocateHere(r.HostPool(), KiB)
	data, err := r.Bytes(b)
	require.NoError(t, err)
	assert.Equal(t, len(data), cap(data), "append cannot reach the guard")
	require.NoError(t, r.freeHere(b))
	data[9] = 1
	r.wantReport(r.Close(), alloc.WriteAfterFree, b, 9, 1, "freeHere")
}

func TestCloseReportsLeaks(t *testing.T) {
	r := newDebugRig(t)
	require.NoError(t, r.Free(r.allocateHere(r.DefaultPool(), 1)))
	for range 3 {
		r.allocateHere(r.DefaultPool(), KiB)
	}
	paused := r.pool("paused")
	require.NoError(t, errOf(paused.NewScope("kv").Alloc(MiB, nil)))
	require.NoError(t, paused.Pause(t.Context(), alloc.DiscardContents))
	overrun := r.allocateHere(r.DefaultPool(), 7)
	r.scribble(r.DefaultStream(), overrun, 7, 1)
	r.allocateHere(r.HostPool(), 100)

	err := r.Close()
	var leaks *alloc.LeakError
	require.ErrorAs(t, err, &leaks)
	assert.ErrorIs(t, err, alloc.ErrLeak)
	assert.ErrorIs(t, err, alloc.ErrCorrupt)
	assert.Len(t, leaks.Blocks, 6)
	assert.Regexp(t, `(?s)^blocks were never freed: 1.00 MiB in 6 blocks\n1 MiB in 1 block "kv", allocated at:\n\t\S+TestCloseReportsLeaks .*`+
		`\n3 KiB in 3 blocks, allocated at:\n\t\S+allocateHere .*\n100 B in 1 block, allocated at:`, leaks.Error())
}

func TestDebugModeOnADeviceWithoutContents(t *testing.T) {
	assert.ErrorIs(t, newRig(t).Check(), alloc.ErrInvalid)
	r := newRig(t, alloc.WithDebug())
	r.free(r.alloc(KiB))
	r.alloc(KiB)
	assert.NoError(t, r.Check())
	assert.ErrorIs(t, r.Close(), alloc.ErrLeak)
}

// A block that is freed while its pool has a graph goes straight to the cache, with its work under way.
func TestWorkOnAnUncheckedFreeIsNoOverrunOfTheNextBlock(t *testing.T) {
	r := newDebugRig(t, torch, alloc.WithPatience(0))
	p, s := r.pool("p"), r.stream()
	old := r.allocateHere(p, 64*KiB)
	g, err := r.Capture(s, p, func(*alloc.Graph) error { return nil })
	require.NoError(t, err)
	release := r.stall(r.DefaultStream())
	require.NoError(t, errors.Join(r.DefaultStream().Fill(old, 0), r.Free(old), g.Close()))
	b := r.allocateHere(p, KiB)
	require.Equal(t, old.Ptr(), b.Ptr())
	release()
	assert.NoError(t, errors.Join(r.Check(), r.Free(b)))

	b = r.allocateHere(p, KiB)
	r.scribble(r.DefaultStream(), b, KiB, 1)
	r.wantReport(r.Check(), alloc.Overrun, b, KiB, 1, "")
	assert.NoError(t, r.Free(b))
}

// The event of an allocation comes after the block is carved, and before its guard is written.
func TestNoGuardIsWrittenToMemoryThatHasGone(t *testing.T) {
	r := newDebugRig(t)
	p := r.pool("p")
	cancel := r.Subscribe(func(trace.Event) { assert.NoError(t, p.Pause(t.Context(), alloc.KeepContents)) }, trace.Alloc)
	b := r.allocateHere(p, KiB)
	cancel()
	assert.NoError(t, errors.Join(p.Resume(t.Context()), r.Check(), r.Free(b)))

	r.Subscribe(func(trace.Event) { assert.ErrorIs(t, r.Close(), alloc.ErrLeak) }, trace.Alloc)
	r.allocateHere(p, KiB)
}

func TestDebugModeRaisesNoFalseAlarm(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newDebugRig(t, policy, alloc.WithLimit(8*MiB))
		var workers sync.WaitGroup
		for seed := range uint64(2) {
			w := innocent{debugRig: r, random: rand.New(rand.NewPCG(seed, uint64(r.Policy()))), own: r.pool(fmt.Sprint("own ", seed))}
			w.streams = []*alloc.Stream{r.stream(), r.stream()}
			w.graphs = r.pool(fmt.Sprint("graphs ", seed))
			workers.Go(func() {
				for i := 0; i < 300 && !t.Failed(); i++ {
					if err := w.step(); !errors.Is(err, alloc.ErrOutOfMemory) {
						assert.NoError(t, err, "seed %d, step %d", seed, i)
					}
				}
				for _, b := range w.live {
					assert.NoError(t, r.Free(b.Block))
				}
			})
		}
		workers.Wait()
		assert.NoError(t, errors.Join(r.Check(), audit(r.Allocator)))
		assert.Positive(t, r.Stats().AllocRetries, "the limit is tight")
	})
}

// innocent is a program that writes every byte of its blocks, and no other.
type innocent struct {
	debugRig
	random      *rand.Rand
	own, graphs *alloc.Pool
	streams     []*alloc.Stream
	live        []innocentBlock
}

type innocentBlock struct {
	alloc.Block
	stream *alloc.Stream
}

// write has s lag a little, and then fill b.
func (w *innocent) write(s *alloc.Stream, b alloc.Block) error {
	return errors.Join(s.Raw().(*host.Stream).Launch(func() error { runtime.Gosched(); return nil }), s.Fill(b, 1))
}

func (w *innocent) step() error {
	ctx, s := w.t.Context(), w.streams[w.random.IntN(2)]
	size := 1 + device.Size(w.random.Int64N(1<<w.random.IntN(17)))
	switch i, choice := w.random.IntN(12), w.random.IntN(40); {
	case choice == 0:
		return w.Check()
	case choice <= 2:
		if err := w.own.Pause(ctx, alloc.Contents(choice-1)); err != nil {
			return err
		}
		// The other worker may have taken the room meanwhile.
		if err := w.own.Resume(ctx); !errors.Is(err, alloc.ErrOutOfMemory) {
			return err
		}
		return w.abandonOwn()
	case choice <= 4:
		return w.replay(s, size)
	case choice == 5:
		b, err := w.HostPool().Alloc(size, s)
		return errors.Join(err, w.Free(b))
	case i < len(w.live):
		b := w.live[i]
		w.live = slices.Delete(w.live, i, i+1)
		return errors.Join(b.stream.Synchronize(ctx), w.write(s, b.Block), w.Free(b.Block))
	}
	b, err := []*alloc.Pool{w.DefaultPool(), w.own, w.graphs}[w.random.IntN(3)].Alloc(size, s)
	if err != nil {
		return err
	}
	w.live = append(w.live, innocentBlock{b, s})
	return w.write(s, b)
}

// abandonOwn frees all, and replaces the paused pool.
func (w *innocent) abandonOwn() (err error) {
	for _, b := range w.live {
		err = errors.Join(err, w.Free(b.Block))
	}
	w.live, err = nil, errors.Join(err, w.own.Close())
	if err == nil {
		w.own, err = w.NewPool(w.own.Name() + "'")
	}
	return err
}

func (w *innocent) replay(s *alloc.Stream, size device.Size) error {
	var result alloc.Block
	g, err := w.Capture(s, w.graphs, func(*alloc.Graph) error {
		scratch, err := w.Alloc(2*size, s)
		if err != nil {
			return err
		}
		if err := errors.Join(s.Fill(scratch, 2), w.Free(scratch)); err != nil {
			return err
		}
		result, err = w.Alloc(size, s)
		return err
	})
	if err != nil {
		return err
	}
	return errors.Join(g.Launch(s), w.write(s, result), w.Free(result), g.Close())
}

package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/trace"
)

// Capture records as a graph what record enqueues on s, which cannot be the
// default stream. It is [Allocator.AnnounceCapture] around the device's own capture.
// If anything fails, the capture has ended and there is no graph.
func (a *Allocator) Capture(s *Stream, pool *Pool, record func(*Graph) error) (made *Graph, err error) {
	if s, err = a.Resolve(s); err != nil {
		return nil, err
	}
	capturer, ok := s.raw.(device.Capturer)
	switch {
	case record == nil:
		return nil, fmt.Errorf("alloc: %w: nothing to capture", ErrInvalid)
	case !ok:
		return nil, fmt.Errorf("alloc: capturing on %v: %w", a.info, errors.ErrUnsupported)
	}
	g, err := a.beginCapture(s, pool, true)
	if err != nil {
		return nil, err
	}
	defer func() { // The graph is closed when record panics, too.
		if made == nil {
			err = errors.Join(fmt.Errorf("alloc: capturing %v: %w", g, err), g.Close())
		}
	}()
	defer g.endCapture()
	if err := g.exec.Capture(capturer, func() error { return record(g) }); err != nil {
		return nil, err
	}
	return g, nil
}

// AnnounceCapture says that the caller is about to begin a capture on s through
// the driver or another library. Call [Graph.EndCapture] after it has ended.
//
// Meanwhile [Allocator.Alloc] on s takes from pool, or from a new pool if that is
// nil, and the allocator makes no call that would break the capture, whichever
// goroutine uses it. The pool keeps its segments until its last graph is closed.
//
// Graphs that share a pool reuse each other's freed blocks, so capture them on one stream, the largest first. A result of one may
// lie where an earlier capture had scratch space, so read it before you launch that earlier graph. [Graph.Launch] keeps such graphs
// from running at the same time. If you launch them through the driver, that is your job.
//
// A block from another pool that the capture allocates, frees or records is not reused while the graph lives. Copies and
// collectives record their blocks. For your own kernels, call [Allocator.RecordStream] during the capture, or keep their inputs live.
// A block that two streams of the capture use is not reused before the capture ends.
func (a *Allocator) AnnounceCapture(s *Stream, pool *Pool) (*Graph, error) {
	s, err := a.Resolve(s)
	if err != nil {
		return nil, err
	}
	return a.beginCapture(s, pool, false)
}

func (a *Allocator) beginCapture(s *Stream, pool *Pool, owned bool) (*Graph, error) {
	if pool != nil {
		if err := a.checkPool(pool); err != nil {
			return nil, err
		}
	}
	g := &Graph{alloc: a, pool: pool, owned: owned, capturing: true}
	g.graphForComm = friend.Offer(graphAPI{&g.exec, g})
	if err := a.reconfigure(g.claimPool); err != nil {
		return nil, err
	}
	err := a.await(context.Background(), a.deviceWaits.Poll) // A wait that has not reached the driver yet would break the capture.
	if err == nil {
		err = g.Include(s)
	}
	if err != nil {
		g.endCapture()
		g.dropClaim()
		return nil, err
	}
	return g, nil
}

// claimPool names the graph, and makes its pool if it was given none. It is called under every lock.
func (g *Graph) claimPool() error {
	a, p := g.alloc, g.pool
	switch {
	case a.closed.Load():
		return errAllocatorClosed
	case p == nil:
	case p.closed:
		return fmt.Errorf("alloc: pool %q is %w", p.name, ErrClosed)
	case p.paused:
		return p.errPaused()
	case p == a.defaultPool || p.options.lent:
		return fmt.Errorf("alloc: %w: pool %q serves ordinary requests, so it cannot hold a graph", ErrInvalid, p.name)
	}
	for g.name == "" || p == nil && a.hasPool(g.name) { // A new pool takes the graph's name, which the program may have used.
		a.serials.graph++
		g.name = fmt.Sprint("graph ", a.serials.graph)
	}
	if p == nil {
		p = a.addPool(g.name, trace.PoolID{a.serials.graph, 0}, poolOptions{policy: a.Policy(), forGraphs: true})
		g.pool = p
	}
	g.blocks.Holder, g.blocks.Kind = g.name, fence.Graph
	p.graphs++
	if p.graphs == 1 {
		p.relistSegments()
	}
	g.countCapture(1)
	a.graphs = append(a.graphs, g)
	return nil
}

// countCapture counts the beginning of the graph's capture, or with -1 its end. It is called under every lock.
func (g *Graph) countCapture(n int) {
	g.pool.captures += n
	g.alloc.captures += n
	g.alloc.deviceWaits.AddCaptures(n)
}

// Include says that s is about to join the capture, by waiting for an event that
// was recorded in it. It stays in the capture until that ends.
func (g *Graph) Include(s *Stream) error {
	a := g.alloc
	s, err := a.Resolve(s)
	if err != nil || s.capture.Load() == g {
		return err
	}
	if s == a.defaultStream {
		return fmt.Errorf("alloc: %w: the default stream cannot be captured; make a stream", ErrInvalid)
	}
	// A stream made elsewhere may synchronise with the default stream, and an event on that would then break the capture.
	streams := []*Stream{s}
	if !s.owned {
		streams = append(streams, a.defaultStream)
	}
	return g.mute(streams, func(enqueued enqueuedWork) error {
		if _, err := a.Resolve(s); err != nil {
			return err
		}
		if err := s.checkNotCapturing(); err != nil {
			return err
		}
		s.beforeCapture.Store(new(enqueued[s]))
		s.capture.Store(g)
		return nil
	})
}

// ExpectAny says that any stream may join the capture without notice, as under a
// framework that does not tell. Until it ends, no event is recorded on any stream,
// and [Graph.Include] need only come before a stream's first block or RecordStream.
func (g *Graph) ExpectAny() error {
	a := g.alloc
	a.lock()
	g.expectsAny = true
	streams := slices.Collect(a.streams.All())
	a.unlock()
	return g.mute(streams, func(enqueuedWork) error { return nil })
}

// muteNewStream keeps events off a stream that may have joined a capture before the allocator knew of it.
func (a *Allocator) muteNewStream(s *Stream) {
	a.mu.AssertHeld()
	for _, g := range a.graphs {
		if g.capturing && g.expectsAny {
			s.timeline.MuteAtOnce()
			g.muted = append(g.muted, s)
		}
	}
}

// mute keeps events off the streams until the capture ends, and then runs commit under every lock. If anything fails, no stream stays muted.
func (g *Graph) mute(streams []*Stream, commit func(before enqueuedWork) error) error {
	a := g.alloc
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	before := enqueuedWork{}
	for i, s := range streams {
		point, blockers := s.timeline.Mute(ctx)
		before[s] = point
		if err := errorOf(blockers); err != nil {
			unmute(streams[:i])
			return fmt.Errorf("alloc: %w", err)
		}
	}
	err := a.reconfigure(func() error {
		if !g.capturing {
			return fmt.Errorf("alloc: %w: the capture of %v has ended", ErrInvalid, g)
		}
		if err := commit(before); err != nil {
			return err
		}
		g.muted = append(g.muted, streams...)
		return nil
	})
	if err != nil {
		unmute(streams)
	}
	return err
}

func unmute(streams []*Stream) {
	for _, s := range streams {
		s.timeline.Unmute()
	}
}

// EndCapture says that a capture announced with [Allocator.AnnounceCapture] has
// ended, well or not. A second call does nothing.
func (g *Graph) EndCapture() error {
	if g.owned {
		return fmt.Errorf("alloc: %w: the capture of %v ends when its function returns", ErrInvalid, g)
	}
	g.endCapture()
	return nil
}

func (g *Graph) endCapture() {
	_ = g.alloc.reconfigure(func() error {
		if !g.capturing {
			return nil
		}
		for _, s := range g.muted {
			s.capture.CompareAndSwap(g, nil)
		}
		unmute(g.muted)
		g.capturing, g.muted = false, nil
		g.countCapture(-1)
		return nil
	})
}

// Capturing returns the graph that s is being captured into, or nil.
func (s *Stream) Capturing() *Graph { return s.capture.Load() }

func (s *Stream) checkNotCapturing() error {
	if g := s.Capturing(); g != nil {
		return fmt.Errorf("alloc: stream %#x is %w into %v", s.id, ErrCapturing, g)
	}
	return nil
}

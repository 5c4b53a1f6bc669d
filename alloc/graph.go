package alloc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/graphexec"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
)

// Graph is captured work, and the claim that it has on memory: the segments of its
// pool, and the blocks from elsewhere that the capture used or freed. It is safe for concurrent use.
type Graph struct {
	graphForComm

	// These fields never change once the capture has begun.
	alloc    *Allocator
	name     string
	pool     *Pool
	owned    bool // Capture made the graph, so the device's graph is the allocator's to launch and to destroy.
	followed bool // The capture began without notice, and the graph is closed only after its launches have finished.
	exec     graphexec.Exec
	blocks   fence.Hold // It holds the blocks from outside the graph's pool.

	// These fields are written under every lock.
	capturing bool
	closed    bool

	// The allocator's lock guards these fields.
	muted      []*Stream // These get no events until the capture ends.
	expectsAny bool

	groups atomic.Pointer[[]graphGroup] // These have captured collectives. The slice is replaced under the allocator's lock.

	// otherPools has the pools of the blocks that the graph holds. Its lock is taken last.
	otherPools struct {
		sync.Mutex
		list []*Pool
	}
}

// String returns a name such as "graph 3".
func (g *Graph) String() string { return g.name }

// Pool returns the pool that the capture allocates from. Give it to another capture to share it.
func (g *Graph) Pool() *Pool { return g.pool }

// hold keeps a block from outside the graph's pool from being reused while the graph lives. It
// reports whether the block is from outside. The caller holds the lock of the block's heap.
func (g *Graph) hold(h *heap, b *block) bool {
	if h.pool == g.pool {
		return false
	}
	h.usesOf(b).AddHold(&g.blocks)
	g.otherPools.Lock()
	defer g.otherPools.Unlock()
	if h.alloc == g.alloc && !slices.Contains(g.otherPools.list, h.pool) {
		g.otherPools.list = append(g.otherPools.list, h.pool)
	}
	return true
}

// Launch enqueues on s, where nil is the default stream, a graph that
// [Allocator.Capture] made. It refuses while a pool that the graph is known to use is paused.
// Graphs that share a pool reuse each other's memory, so s first waits for the pool's last launch, if that was on another stream.
func (g *Graph) Launch(s *Stream) error {
	s, err := g.alloc.Resolve(s)
	if err != nil {
		return err
	}
	call := s.enqueueing.Begin()
	defer s.enqueueing.End(call)
	if err := g.exec.Launch(s.raw, s.timeline, &g.pool.launchOrder, func() error { return g.checkLaunch(s) }); err != nil {
		return fmt.Errorf("alloc: launching %v: %w", g, err)
	}
	for _, group := range g.allGroups() {
		group.Launched(s)
	}
	return nil
}

func (g *Graph) checkLaunch(s *Stream) error {
	g.alloc.lock()
	defer g.alloc.unlock()
	g.otherPools.Lock()
	defer g.otherPools.Unlock()
	if g.pool.paused {
		return g.pool.errPaused()
	}
	for _, p := range g.otherPools.list {
		if p.paused {
			return p.errPaused()
		}
	}
	return s.checkNotCapturing()
}

// Closed reports whether Close has succeeded.
func (g *Graph) Closed() bool {
	g.alloc.lock()
	defer g.alloc.unlock()
	return g.closed
}

// Close waits for the graph's launches, destroys it, and ends its claim on memory.
// A pool that was made for a capture closes with its last graph; its live blocks stay valid.
//
// If the graph was only announced, destroy the device's graph first. Its launches
// are unknown, so Close waits for the work on all of the allocator's streams.
//
// After an error, Close can be called again.
func (g *Graph) Close() error {
	a, p := g.alloc, g.pool
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	if err := g.close(ctx); err != nil {
		return fmt.Errorf("alloc: closing %v: %w", g, err)
	}
	ifClosed := func(other *Pool) bool { return other == p && p.closed }
	a.reapPools(wait.Once, ifClosed, new(wait.Blockers))
	if p.isPausedInVain() {
		return p.Close()
	}
	a.newReleaser().releaseBestEffort(a.idleSegmentsIn(ifClosed, &a.idle.closed))
	return nil
}

func (g *Graph) close(ctx context.Context) error {
	a := g.alloc
	a.lock()
	capturing, closed := g.capturing, g.closed
	a.unlock()
	switch {
	case closed:
		return nil
	case capturing:
		return fmt.Errorf("it is still %w", ErrCapturing)
	}
	if err := g.awaitLaunches(ctx); err != nil {
		return err
	}
	if err := a.await(ctx, func(found *wait.Blockers) { g.pool.launchOrder.Forget(&g.exec, found) }); err != nil {
		return err
	}
	g.taintIfFailed()
	g.dropClaim()
	return nil
}

func (g *Graph) awaitLaunches(ctx context.Context) error {
	if g.followed {
		return nil
	}
	if !g.owned {
		return g.alloc.await(ctx, workOn(g.alloc.allStreams()...).poll)
	}
	if err := g.exec.Destroy(); err != nil {
		return err
	}
	return g.alloc.await(ctx, g.exec.PollLaunches)
}

// checkGroups returns the error of a group that can no longer run the graph's collectives.
func (g *Graph) checkGroups() error {
	for _, group := range g.allGroups() {
		if err := group.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (g *Graph) allGroups() []graphGroup {
	if groups := g.groups.Load(); groups != nil {
		return *groups
	}
	return nil
}

// taintIfFailed keeps the graph's memory from being reused while the peers of a failed group may write to it.
func (g *Graph) taintIfFailed() {
	var failures []failure.Record
	for _, group := range g.allGroups() {
		if f := group.Failure(); f != nil && f.Peers() != failure.Stopped {
			failures = append(failures, f)
		}
	}
	switch len(failures) {
	case 0:
		return
	case 1:
		g.blocks.Fail(failures[0])
	default: // A hold can follow only one failure.
		g.blocks.Taint()
	}
	g.pool.withholdCaptured()
}

// withholdCaptured keeps the segments that a watcher's captured work has used from serving any more requests.
// The blocks of that work may have been freed and joined long ago, so a whole segment is the least that is safe.
func (p *Pool) withholdCaptured() {
	p.alloc.lockAll()
	defer p.alloc.unlockAll()
	for _, seg := range p.segments() {
		switch {
		case len(seg.state.Capturers()) == 0:
		case seg.mapping != nil:
			seg.heap.withholdRange()
		case seg.blocks.First() != nil:
			seg.heap.arena.Withhold(&seg.blocks)
		}
	}
}

// dropClaim closes a graph that has no work under way.
func (g *Graph) dropClaim() {
	a, p := g.alloc, g.pool
	g.blocks.Release()
	_ = a.reconfigure(func() error {
		if g.closed {
			return nil
		}
		g.closed = true
		g.groups.Store(nil) // A live block can keep the graph, which must not keep a communicator in turn.
		a.graphs = slices.DeleteFunc(a.graphs, func(other *Graph) bool { return other == g })
		p.graphs--
		if p.graphs == 0 {
			p.closed = p.closed || p.options.forGraphs
			p.relistSegments()
		}
		return nil
	})
	p.dropWhatIsDone()
}

// graphForComm hides graphAPI from the public API. Package comm reaches it with friend.Of.
type graphForComm = friend.Methods[graphAPI]

// graphAPI is what package comm needs of a graph that holds its collectives.
//
// If a group has failed when the graph is closed, its peers may still write to the graph's memory.
// The graph's blocks from outside its pool are then tainted, and its pool's segments that collectives have used serve no more requests.
type graphAPI struct {
	*graphexec.Exec
	graph *Graph
}

// graphGroup is a communicator whose collectives a graph holds.
type graphGroup interface {
	// Err says why the graph cannot be launched, or is nil.
	Err() error
	// Launched follows each launch that the allocator makes.
	Launched(*Stream)
	// Failure returns nil unless the group has failed.
	Failure() failure.Record
}

// AddGroup says that the graph holds a group's collectives.
func (api graphAPI) AddGroup(group graphGroup) {
	g := api.graph
	g.alloc.lock()
	defer g.alloc.unlock()
	if g.allGroups() == nil {
		api.Require(g.checkGroups)
	}
	g.groups.Store(new(append(slices.Clip(g.allGroups()), group)))
}

// Owned reports whether [Allocator.Capture] made the graph. If not, it is the application's to destroy.
func (api graphAPI) Owned() bool { return api.graph.owned }

// Destroyed reports whether the device's graph is known to be gone.
func (api graphAPI) Destroyed() bool { return api.graph.Closed() || api.Exec.Destroyed() }

package alloc

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
	"github.com/segalloc/segalloc/snapshot"
)

// forHooks hides hooksAPI from the public API. Packages hooks and streamalloc reach it with friend.Of.
type forHooks = friend.Methods[hooksAPI]

// hooksAPI is what packages hooks and streamalloc need of an allocator.
type hooksAPI struct{ alloc *Allocator }

// PoolOf returns the pool of a block that is not empty.
func (hooksAPI) PoolOf(b Block) *Pool { return b.pool() }

// HasSource reports whether a pool was made with [PoolSource].
func (hooksAPI) HasSource(p *Pool) bool { return p.hasSource() }

// OnDevice reports whether a block is in the allocator's device memory. An empty block is not.
func (api hooksAPI) OnDevice(b Block) bool { return b.block != nil && b.pool().alloc == api.alloc }

// watch is a watcher's subscription to segments.
type watch struct {
	alloc      *Allocator
	holder     *lease.Holder
	filter     lease.PoolFilter
	takesSpans bool                    // The watcher can register several pages as one, so its pools go on paging.
	named      atomic.Pointer[[]*Pool] // The watcher takes these whatever the filter says. The slice is replaced under the allocator's lock.
	stopped    bool                    // The allocator's lock guards it.
}

// Watch offers the watcher every segment that passes the filter or is in one of the given pools, and subscribes
// it to those to come. It does both in one step, so no segment is missed or offered twice. Errors call the watcher by name.
func (api hooksAPI) Watch(name string, watcher lease.Watcher, filter lease.PoolFilter, takesSpans bool, pools ...*Pool) (*watch, error) {
	a := api.alloc
	for _, p := range pools {
		if err := a.checkPool(p); err != nil {
			return nil, err
		}
	}
	a.lock()
	defer a.unlock()
	if err := a.checkOpen(); err != nil {
		return nil, err
	}
	w := &watch{alloc: a, holder: &lease.Holder{Watcher: watcher, Name: name}, filter: filter, takesSpans: takesSpans}
	w.named.Store(new(slices.Clone(pools)))
	a.watches = append(slices.Clip(a.watches), w)
	w.seed(w.takes)
	a.refreshPagedHeaps()
	return w, nil
}

// refreshPagedHeaps follows a change to the watchers, because one that takes no spans keeps its pools from placing blocks in pages.
func (a *Allocator) refreshPagedHeaps() {
	for _, p := range a.pools {
		for _, h := range p.pagedHeaps {
			h.lock()
			h.refresh()
			h.unlock()
		}
	}
}

// keepAddresses keeps a segment's addresses from being used again until the watcher has been destroyed.
func (w *watch) keepAddresses(seg *segment, captured bool) {
	seg.state.KeepAddressesFor(w.holder, captured)
	if p := seg.pool; seg.addressesFromRange && !slices.Contains(p.addressKeepers, w.holder) {
		p.addressKeepers = append(slices.DeleteFunc(p.addressKeepers, (*lease.Holder).Destroyed), w.holder)
	}
}

// seed offers the segments of the chosen pools, oldest first, as a watcher that had been there all along saw them.
func (w *watch) seed(chosen poolFilter) {
	for seg := range w.alloc.segments.byID.All() {
		if chosen(seg.pool) && w.lacks(seg) {
			w.offer(seg, true)
		}
	}
}

// lacks reports whether a segment could be offered, and has not been.
func (w *watch) lacks(seg *segment) bool {
	return seg.state.InService() && !seg.state.LeasedTo(w.holder)
}

// Demand offers the watcher the segments under a live block, although it does not take the block's pool.
func (w *watch) Demand(b Block) error {
	a := w.alloc
	a.lock()
	defer a.unlock()
	var under []*segment
	err := a.withUsableBlock(b, func(h *heap, _ *block) {
		if h.alloc == a && !w.stopped {
			under = segmentsUnder(nil, b.block, b.ptr, b.size)
		}
	})
	for _, seg := range under {
		if w.lacks(seg) {
			w.offer(seg, false)
		}
	}
	return err
}

func (w *watch) offer(seg *segment, seed bool) {
	a := w.alloc
	a.mu.AssertHeld()
	if a.captures > 0 { // The watcher's library may be capturing, and would then remember the registration.
		w.keepAddresses(seg, false)
	}
	seg.state.Offer(lease.New(w.holder, lease.Segment(seg.Segment), seed, func() {
		a.lock()
		seg.state.DropEndedLeases()
		a.unlock()
		a.unmap(seg)
	}))
}

// Add extends the watch to a pool, in one step like Watch.
func (w *watch) Add(p *Pool) error {
	a := w.alloc
	if err := a.checkPool(p); err != nil {
		return err
	}
	a.lock()
	defer a.unlock()
	if w.stopped {
		return fmt.Errorf("alloc: the watch of %q is %w", w.holder.Name, ErrClosed)
	}
	if w.takes(p) {
		return nil
	}
	named := append(slices.Clip(*w.named.Load()), p)
	w.seed(func(p *Pool) bool { return !w.takes(p) && w.wouldTake(named, p) })
	w.named.Store(&named) // This comes last, because Covers takes no lock and must not be true before the offers.
	a.refreshPagedHeaps()
	return nil
}

// Remove undoes Add, and calls release with the segments of the pools that the watcher has thereby ceased to take, oldest first.
// Their claimed leases stay until the watcher releases them, which it should do in that call.
func (w *watch) Remove(p *Pool, release func([]snapshot.SegmentID)) error {
	a := w.alloc
	if err := a.checkPool(p); err != nil {
		return err
	}
	var dropped []snapshot.SegmentID
	a.lock()
	named := slices.DeleteFunc(slices.Clone(*w.named.Load()), p.is)
	for seg := range a.segments.byID.All() {
		if w.takes(seg.pool) && !w.wouldTake(named, seg.pool) {
			dropped = append(dropped, seg.ID)
		}
	}
	w.named.Store(&named)
	a.refreshPagedHeaps()
	a.unlock()

	release(dropped)

	a.lock()
	defer a.unlock()
	if !w.stopped { // An Add may have come meanwhile, and has then passed over the segments that were still leased.
		w.seed(w.takes)
	}
	return nil
}

// Takes reports whether the watcher is offered the segments of a block that is not empty.
func (w *watch) Takes(b Block) bool {
	return b.block != nil && b.pool().alloc == w.alloc && w.takes(b.pool())
}

// Covers reports whether it is, and the block does not span several of them.
func (w *watch) Covers(b Block) bool {
	if !w.Takes(b) {
		return false
	}
	_, err := w.alloc.SegmentOf(b)
	return !errors.Is(err, ErrSpans)
}

func (w *watch) takes(p *Pool) bool { return w.wouldTake(*w.named.Load(), p) }

// wouldTake is takes for the given named pools. The blocks of a lent pool go wherever the default pool's do.
func (w *watch) wouldTake(named []*Pool, p *Pool) bool {
	return w.filter == lease.AllPools && !p.options.invited || slices.Contains(named, p) || p.options.lent && w.wouldTake(named, w.alloc.defaultPool)
}

// Stop ends the offers. Claimed leases stay, and can still be recalled.
func (w *watch) Stop() {
	a := w.alloc
	a.lock()
	defer a.unlock()
	w.stopped = true
	a.watches = slices.DeleteFunc(slices.Clone(a.watches), func(other *watch) bool { return other == w })
	for seg := range a.segments.byID.All() {
		seg.state.DropOffer(w.holder)
	}
	a.refreshPagedHeaps()
}

// Captured says that a graph has captured the watcher's work on the live block b. Until MarkDestroyed,
// its segment cannot be paused, and if the segment is released, its addresses are not used again.
func (w *watch) Captured(b Block) error {
	a := w.alloc
	a.lock()
	defer a.unlock()
	var spans error
	err := a.withUsableBlock(b, func(h *heap, _ *block) {
		if h.alloc != a {
			return
		}
		if w.takes(h.pool) && !w.takesSpans {
			if _, spans = b.soleSegment(); spans != nil {
				return
			}
		}
		for _, seg := range segmentsUnder(nil, b.block, b.ptr, b.size) {
			w.keepAddresses(seg, true)
		}
	})
	a.refreshPagedHeaps()
	return errors.Join(err, spans)
}

// graphUse is a graph that holds a watcher's work.
type graphUse struct {
	graph  *Graph
	holder *lease.Holder
}

func (u graphUse) ended() bool { return u.graph.closed || u.holder.Destroyed() }

// neededByGraph reports whether a graph keeps the segment from being retired. The caller holds the allocator's lock.
func (s *segment) neededByGraph() bool {
	s.graphs = slices.DeleteFunc(s.graphs, graphUse.ended)
	return len(s.graphs) > 0
}

// KeepFor keeps segments mapped until a graph is closed, because the graph holds the watcher's work on one registration of them all.
// If one of them has been retired, it returns that one's ID, and keeps none. Otherwise it returns 0.
func (w *watch) KeepFor(g *Graph, ids []snapshot.SegmentID) (retired snapshot.SegmentID) {
	a, use := w.alloc, graphUse{g, w.holder}
	a.lock()
	defer a.unlock()
	for _, id := range ids {
		if a.segments.byID.Get(uint64(id)) == nil {
			return id
		}
	}
	for _, id := range ids {
		if seg := a.segments.byID.Get(uint64(id)); !slices.Contains(seg.graphs, use) {
			seg.graphs = append(seg.graphs, use)
			w.keepAddresses(seg, true)
		}
	}
	a.refreshPagedHeaps()
	return 0
}

// MarkDestroyed says that what stood behind the watcher has been destroyed, and remembers no addresses.
func (w *watch) MarkDestroyed() {
	w.holder.MarkDestroyed()
	w.alloc.lock()
	w.alloc.refreshPagedHeaps()
	w.alloc.unlock()
	_ = w.alloc.freeAddresses() // EmptyCache and Close try again what fails here, and report it.
}

package alloc

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
)

// Watcher is told of every segment, and can keep one mapped until it is done
// with it. Package hooks is built on this; most programs want that instead.
type Watcher interface {
	// Offer tells of a segment, before any block of a new one is handed out.
	// It runs under the allocator's lock, and must only take note.
	Offer(*Lease)
	// Flush follows the offer of a new segment, with no lock held.
	// The allocation waits for it, so it must bound its own waits.
	Flush()
	// Recall asks for a claimed lease to be released.
	// It runs under the allocator's lock, and must only take note.
	Recall(*Lease)
	// Ready reports, by the end of ctx, whether a recall would be served soon.
	// While it would not, the segments that the watcher holds stay in the cache. If it
	// has yet to claim some that were there before it, no wait to save memory is for it.
	Ready(ctx context.Context) bool
}

// Reach says which pools a watcher gets without naming them. None gets a pool that is [ByInvitation].
type Reach uint8

// The reaches.
const (
	AllPools Reach = iota
	LockstepPools
	NoPools
)

// Watch is a watcher's subscription.
type Watch struct {
	alloc   *Allocator
	name    string
	watcher Watcher
	reach   Reach

	named    atomic.Pointer[[]*Pool] // replaced under Allocator.mu
	unseeded atomic.Int64            // offers by Watch and Add that are still open

	// Guarded by Allocator.mu.
	stopped bool
	gone    bool
}

// Watch offers w every segment in its reach or in the given pools, and subscribes
// it to the rest, in one step: none is missed or offered twice. Errors call the watcher by name.
func (a *Allocator) Watch(name string, w Watcher, reach Reach, pools ...*Pool) (*Watch, error) {
	if a.unmade() || w == nil || reach > NoPools {
		return nil, fmt.Errorf("alloc: %w: nil allocator, nil watcher or unknown reach", ErrInvalid)
	}
	for _, p := range pools {
		if err := a.checkPool(p); err != nil {
			return nil, err
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.checkOpen(); err != nil {
		return nil, err
	}
	watch := &Watch{alloc: a, name: name, watcher: w, reach: reach}
	watch.named.Store(new(slices.Clone(pools)))
	a.watches = append(slices.Clip(a.watches), watch)
	// Oldest first, as a watcher that had been there all along saw them.
	for _, seg := range a.segmentsByAge() {
		watch.offer(seg, true)
	}
	return watch, nil
}

var errNoWatch = fmt.Errorf("alloc: %w: no watch; see Allocator.Watch", ErrInvalid)

func (w *Watch) unmade() bool { return w == nil || w.alloc == nil }

// Add extends the watch to p, in one step like [Allocator.Watch].
func (w *Watch) Add(p *Pool) error {
	if w.unmade() {
		return errNoWatch
	}
	a := w.alloc
	if err := a.checkPool(p); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if w.stopped {
		return fmt.Errorf("alloc: the watch of %q is %w", w.name, ErrClosed)
	}
	if w.takes(p) {
		return nil
	}
	named := append(slices.Clip(*w.named.Load()), p)
	for _, seg := range a.segmentsByAge() {
		if !w.takes(seg.pool) && w.takesWith(named, seg.pool) {
			w.offerAnyPool(seg, true)
		}
	}
	w.named.Store(&named) // last, since Covers takes no lock
	return nil
}

// Covers reports whether the watcher is offered the segment of a block that is not empty.
func (w *Watch) Covers(b Block) bool {
	return !w.unmade() && b.node != nil && b.node.heap.alloc == w.alloc && w.takes(b.node.heap.pool)
}

func (w *Watch) takes(p *Pool) bool { return w.takesWith(*w.named.Load(), p) }

func (w *Watch) takesWith(named []*Pool, p *Pool) bool {
	return !p.invited && (w.reach == AllPools || w.reach == LockstepPools && p.lockstep) ||
		slices.Contains(named, p) || p.lent && w.takesWith(named, w.alloc.DefaultPool())
}

// Stop ends the offers. Claimed leases stay, and can still be recalled.
func (w *Watch) Stop() {
	if w.unmade() {
		return
	}
	a := w.alloc
	a.mu.Lock()
	w.stopped = true
	a.watches = slices.DeleteFunc(slices.Clone(a.watches), func(other *Watch) bool { return other == w })
	segments := a.allSegments()
	a.mu.Unlock()
	for seg := range inBatches(&a.mu, segments) {
		seg.leases = slices.DeleteFunc(seg.leases, func(l *Lease) bool { return l.watch == w && l.withdraw() })
	}
}

// readyNow asks the watcher without waiting. It must be called with no lock held.
func (w *Watch) readyNow() bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return w.watcher.Ready(ctx)
}

// offer tells of seg, if it is in the watcher's reach. It needs a.mu.
func (w *Watch) offer(seg *segment, seed bool) {
	if w.takes(seg.pool) {
		w.offerAnyPool(seg, seed)
	}
}

// offerAnyPool tells of seg, if it is in service. It needs a.mu.
func (w *Watch) offerAnyPool(seg *segment, seed bool) {
	if seg.phase != inService {
		return
	}
	if w.alloc.captures > 0 {
		seg.keep(w, false)
	}
	if seed {
		w.unseeded.Add(1)
	}
	l := &Lease{seg: seg, watch: w, seed: seed}
	seg.leases = append(seg.leases, l)
	w.watcher.Offer(l)
}

const (
	leaseOffered uint32 = iota
	leaseClaimed
	leaseAbandoned
	leaseEnded
)

// Lease is one watcher's right to keep one segment mapped.
type Lease struct {
	seg   *segment
	watch *Watch
	state atomic.Uint32
	seed  bool // the segment was there before the watcher asked for it
}

func (l *Lease) unmade() bool { return l == nil || l.seg == nil }

// Segment returns the segment.
func (l *Lease) Segment() Segment {
	if l.unmade() {
		return Segment{}
	}
	return l.seg.Segment
}

// Claim keeps the segment mapped until Release. It reports false if the segment
// has left the cache since the offer: a watcher that is behind holds nothing up.
func (l *Lease) Claim() bool { return !l.unmade() && l.answer(leaseClaimed) }

// answer moves a lease that is still on offer to the given state, and reports whether it was.
func (l *Lease) answer(state uint32) bool {
	open := l.state.CompareAndSwap(leaseOffered, state)
	if open && l.seed {
		l.watch.unseeded.Add(-1)
	}
	return open
}

// Ended reports whether the offer has lapsed or the lease has been released.
func (l *Lease) Ended() bool { return l.unmade() || l.state.Load() == leaseEnded }

func (l *Lease) withdraw() bool { return l.answer(leaseEnded) }

// Release ends the lease. The last one on a recalled segment unmaps it, on the
// caller's goroutine. It must not be called from Offer or Recall.
func (l *Lease) Release() {
	if l.unmade() {
		return
	}
	a := l.watch.alloc
	a.mu.Lock()
	l.withdraw()
	l.state.Store(leaseEnded)
	l.seg.leases = slices.DeleteFunc(l.seg.leases, func(other *Lease) bool { return other == l })
	a.unmapAndUnlock(l.seg)
}

// Abandon says that a claimed lease will never be released. The segment stays
// mapped until the allocator closes, and nothing waits for it.
func (l *Lease) Abandon() {
	if !l.unmade() {
		l.watch.alloc.abandoned.Store(true)
		l.state.CompareAndSwap(leaseClaimed, leaseAbandoned)
	}
}

// recall withdraws the offers of s that nobody took up, and asks for the rest back. It needs a.mu.
func (s *segment) recall() {
	s.leases = slices.DeleteFunc(s.leases, (*Lease).withdraw)
	for _, l := range s.leases {
		if l.state.Load() == leaseClaimed {
			l.watch.watcher.Recall(l)
		}
	}
}

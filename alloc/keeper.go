package alloc

import (
	"errors"
	"fmt"
	"slices"
)

// keeper is a watcher that may remember a segment's addresses after it has let
// the segment go. NCCL does that with a registration that a capture has seen, and
// would take a new segment at those addresses for the old one.
type keeper struct {
	watch    *Watch
	captured bool // its captured work uses the segment, so even a pause would mislead it
}

// keep needs a.mu.
func (s *segment) keep(w *Watch, captured bool) {
	if i := slices.IndexFunc(s.keepers, func(k keeper) bool { return k.watch == w }); i >= 0 {
		s.keepers[i].captured = s.keepers[i].captured || captured
		return
	}
	s.keepers = append(s.keepers, keeper{w, captured})
}

// kept reports whether the addresses must not be used again. It needs a.mu.
func (s *segment) kept() bool {
	s.keepers = slices.DeleteFunc(s.keepers, func(k keeper) bool { return k.watch.gone })
	return len(s.keepers) > 0 && !s.pool.alloc.closed.Load()
}

// Captured says that a graph has captured the watcher's work on the live block b.
// Until [Watch.Gone], its segment cannot be paused, and if it is released, its
// addresses are not used again. The second also holds for every segment that is
// offered during a capture.
func (w *Watch) Captured(b Block) error {
	if w.unmade() {
		return errNoWatch
	}
	a := w.alloc
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.withUsableBlock(b, func(n *node) error {
		if n.heap.alloc == a {
			n.seg.keep(w, true)
		}
		return nil
	})
}

// spoilCaptured spoils the segments of p that captured work of a watcher's has
// used. Its blocks there may have been freed and merged long ago. It takes its own locks.
func (p *Pool) spoilCaptured() {
	a := p.alloc
	a.mu.Lock()
	segments := slices.DeleteFunc(p.segments(), func(seg *segment) bool {
		return !slices.ContainsFunc(seg.keepers, func(k keeper) bool { return k.captured })
	})
	a.mu.Unlock()
	for _, seg := range segments {
		a.mu.Lock()
		h := seg.heap
		h.mu.Lock()
		a.mu.Unlock()
		h.spoil(seg)
		h.unlock()
	}
}

// Gone says that what stood behind the watcher has been destroyed, and remembers no addresses.
func (w *Watch) Gone() {
	if w.unmade() {
		return
	}
	w.alloc.mu.Lock()
	w.gone = true
	w.alloc.mu.Unlock()
	_ = w.alloc.freeVacated() // what fails is tried again, and reported, by EmptyCache and Close
}

// freeVacated gives back the addresses that nobody keeps any more. It takes a.mu.
func (a *Allocator) freeVacated() error {
	var due []*segment
	a.mu.Lock()
	for _, seg := range a.vacated {
		if seg.phase == unmapped && !seg.kept() {
			seg.phase, due = unmapping, append(due, seg)
		}
	}
	a.mu.Unlock()
	var errs []error
	for _, seg := range due {
		err := a.dev.Unmap(seg.Addr)
		a.mu.Lock()
		if seg.phase = unmapped; err != nil {
			errs = append(errs, fmt.Errorf("freeing the addresses of %v: %w", seg.Segment, err))
		} else {
			a.vacated.remove(seg)
		}
		a.mu.Unlock()
	}
	return errors.Join(errs...)
}

// noteVacated is freeVacated for a closed allocator, which must also wait for
// the addresses that other goroutines are giving back. It takes a.mu.
func (a *Allocator) noteVacated(left *obstacles) {
	err := a.freeVacated()
	a.mu.Lock()
	defer a.mu.Unlock()
	left.fail(err)
	left.waiting = left.waiting || err == nil && len(a.vacated) > 0
}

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
	a := w.alloc
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.withBlock(b, func(n *node) error {
		if n.heap.pool.paused {
			return n.heap.pool.errPaused()
		}
		if n.heap.alloc == a {
			n.seg.keep(w, true)
		}
		return nil
	})
}

// Gone says that what stood behind the watcher has been destroyed, and remembers no addresses.
func (w *Watch) Gone() {
	w.alloc.mu.Lock()
	w.gone = true
	w.alloc.mu.Unlock()
	_ = w.alloc.freeVacated() // what fails is tried again, and reported, by EmptyCache and Close
}

// freeVacated gives back the addresses that nobody keeps any more. It takes a.mu.
func (a *Allocator) freeVacated() error {
	var due []*segment
	a.mu.Lock()
	a.vacated = slices.DeleteFunc(a.vacated, func(seg *segment) bool {
		if seg.kept() {
			return false
		}
		due = append(due, seg)
		return true
	})
	a.mu.Unlock()
	var errs []error
	for _, seg := range due {
		if err := a.dev.Unmap(seg.Addr); err != nil {
			errs = append(errs, fmt.Errorf("freeing the addresses of %v: %w", seg.Segment, err))
			a.mu.Lock()
			a.vacated = append(a.vacated, seg)
			a.mu.Unlock()
		}
	}
	return errors.Join(errs...)
}

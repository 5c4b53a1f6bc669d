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
	// While it would not, the segments that the watcher holds stay in the cache.
	Ready(ctx context.Context) bool
}

// Watch is a watcher's subscription.
type Watch struct {
	alloc   *Allocator
	name    string
	watcher Watcher
}

// Watch offers w every segment there is and subscribes it to the rest, in one
// step: none is missed or offered twice. Errors call the watcher by name.
func (a *Allocator) Watch(name string, w Watcher) (*Watch, error) {
	if w == nil {
		return nil, fmt.Errorf("alloc: %w: nil watcher", ErrInvalid)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.checkOpen(); err != nil {
		return nil, err
	}
	watch := &Watch{a, name, w}
	a.watches = append(slices.Clip(a.watches), watch)
	// Oldest first, as a watcher that had been there all along saw them.
	for _, seg := range a.segmentsByAge() {
		watch.offer(seg)
	}
	return watch, nil
}

// Stop ends the offers. Claimed leases stay, and can still be recalled.
func (w *Watch) Stop() {
	a := w.alloc
	a.mu.Lock()
	defer a.mu.Unlock()
	a.watches = slices.DeleteFunc(slices.Clone(a.watches), func(other *Watch) bool { return other == w })
	for e := range a.segments.All() {
		e.Value.leases = slices.DeleteFunc(e.Value.leases, func(l *Lease) bool { return l.watch == w && l.withdraw() })
	}
}

// offer needs a.mu.
func (w *Watch) offer(seg *segment) {
	l := &Lease{seg: seg, watch: w}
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
}

// Segment returns the segment.
func (l *Lease) Segment() Segment { return l.seg.Segment }

// Claim keeps the segment mapped until Release. It reports false if the segment
// has left the cache since the offer: a watcher that is behind holds nothing up.
func (l *Lease) Claim() bool { return l.state.CompareAndSwap(leaseOffered, leaseClaimed) }

// Ended reports whether the offer has lapsed or the lease has been released.
func (l *Lease) Ended() bool { return l.state.Load() == leaseEnded }

func (l *Lease) withdraw() bool { return l.state.CompareAndSwap(leaseOffered, leaseEnded) }

// Release ends the lease. The last one on a recalled segment unmaps it, on the
// caller's goroutine. It must not be called from Offer or Recall.
func (l *Lease) Release() {
	a := l.watch.alloc
	a.mu.Lock()
	l.state.Store(leaseEnded)
	l.seg.leases = slices.DeleteFunc(l.seg.leases, func(other *Lease) bool { return other == l })
	a.unmapAndUnlock(l.seg)
}

// Abandon says that a claimed lease will never be released. The segment stays
// mapped until the allocator closes, and nothing waits for it.
func (l *Lease) Abandon() { l.state.CompareAndSwap(leaseClaimed, leaseAbandoned) }

// recall withdraws the offers of s that nobody took up, and asks for the rest back. It needs a.mu.
func (s *segment) recall() {
	s.leases = slices.DeleteFunc(s.leases, (*Lease).withdraw)
	for _, l := range s.leases {
		if l.state.Load() == leaseClaimed {
			l.watch.watcher.Recall(l)
		}
	}
}

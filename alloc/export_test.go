package alloc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/snapshot"
)

// Inspect returns the statistics and a snapshot of one moment, and whatever is wrong with the structures then.
// The statistics are those of each pool by name, and under "" of all.
func (a *Allocator) Inspect() (map[string]Stats, *snapshot.Snapshot, error) {
	a.lockAll()
	defer a.unlockAll()
	stats := map[string]Stats{"": a.statsOf(&a.account, everyPool)}
	for _, p := range a.pools {
		stats[p.name] = a.statsOf(&p.account, p.is)
	}
	var errs []error
	for _, h := range a.heaps {
		errs = append(errs, h.check(), h.checkIdle())
	}
	a.eachAccount(func(c *account) {
		for k := range tallies {
			for g := range gauges {
				var shares int64
				for _, h := range c.heaps {
					shares += h.ledger.share[k][g]
				}
				if peak := c.peaks[k][g]; shares > peak && !a.joint.on {
					errs = append(errs, fmt.Errorf("gauge %d: shares of %d exceed the peak of %d", g, shares, peak))
				}
			}
		}
	})
	return stats, a.snapshotLocked(), errors.Join(errs...)
}

// StreamCount returns the number of streams that the allocator still tracks.
func (a *Allocator) StreamCount() int {
	streams := map[*Stream]bool{}
	for _, h := range a.allHeaps(everyPool) {
		streams[h.stream] = true
	}
	return len(streams)
}

func (h *heap) check() error {
	listed := map[*node]bool{}
	for i := range h.free {
		own := map[*node]bool{}
		if err := h.free[i].check(own); err != nil {
			return err
		}
		for n := range own {
			if listed[n] = true; h.setOf(n) != &h.free[i] {
				return fmt.Errorf("%v is on shelf %d", n.ptr, i)
			}
		}
	}
	for i, seg := range h.segments {
		if seg.index != i || seg.first.prev != nil {
			return fmt.Errorf("%v is misfiled", seg.Segment)
		}
		for n := seg.first; n != nil; n = n.next {
			free := n.state == snapshot.Inactive
			switch {
			case n.seg != seg || n.kind != seg.kind || n.next != nil && n.next.prev != n:
				return fmt.Errorf("%v is mislinked", n.ptr)
			case free && n.next != nil && n.next.state == snapshot.Inactive:
				return fmt.Errorf("%v is not merged with its free neighbour", n.ptr)
			case listed[n] != (free && !seg.spoiled):
				return fmt.Errorf("%v is %v, and in the free set: %v", n.ptr, n.state, listed[n])
			}
			delete(listed, n)
		}
	}
	if len(listed) > 0 {
		return fmt.Errorf("%d free nodes are in no segment", len(listed))
	}
	return nil
}

func (s *freeSet) check(listed map[*node]bool) (err error) {
	var last *node
	var walk func(n, parent *node, c class)
	walk = func(n, parent *node, c class) {
		if n == nil {
			return
		}
		walk(n.left, n, c)
		if n.left != nil && !n.planted || parent != nil && (n.planted != parent.planted || n.planted && n.priority() > parent.priority()) || n.class != c || classOf(n.size) != c || last != nil && !last.before(n) {
			err = fmt.Errorf("%v is out of place in the free set", n.ptr)
		}
		listed[n], last = true, n
		walk(n.right, n, c)
	}
	for c, root := range &s.roots {
		word := s.words[c/64]
		if (root != nil) != (word>>(c%64)&1 == 1) || word != 0 && s.summary>>(c/64)&1 == 0 {
			return fmt.Errorf("the bitmap is wrong at class %d", c)
		}
		walk(root, nil, class(c))
	}
	return err
}

// TuningOf returns the tuning in force.
func TuningOf(a *Allocator) TorchSettings { return a.tuning.Load().torch }

// PeakKeeping names the way in which peaks are kept now, and leaves it so.
func PeakKeeping(a *Allocator) string {
	a.lockAll()
	defer a.unlockAll()
	switch {
	case a.joint.on:
		return "joint"
	case a.lead.leader != nil:
		return "lead"
	}
	return "shares"
}

// ReapNow completes the pending frees that can be.
func ReapNow(a *Allocator) { a.reapAll(everyPool, new(obstacles)) }

// Parked returns 1 if the default stream has a parked block, and leaves it so.
func Parked(a *Allocator) int {
	if a.standard.heap.mu.parked {
		return 1
	}
	return 0
}

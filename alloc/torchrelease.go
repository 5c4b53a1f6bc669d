package alloc

import (
	"cmp"
	"context"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// collectGarbage releases the default pool's older idle segments, until what is reserved is under the threshold.
func (m *miss) collectGarbage() {
	if m.torch.GCThreshold == 0 {
		return
	}
	p := m.DefaultPool()
	m.mu.Lock()
	ceiling, capturing := m.ceiling(), m.captures > 0
	excess := m.reserved.All.Current - device.Size(m.torch.GCThreshold*float64(ceiling))
	m.mu.Unlock()
	if ceiling == unlimited || excess <= 0 || capturing {
		return
	}
	idle := slices.DeleteFunc(m.idleSegments(p.is), func(c candidate) bool { return c.kind == small })
	var garbage []candidate
	for excess > 0 && len(idle) > 0 {
		var ages uint64
		for _, c := range idle {
			ages += c.age
		}
		count := uint64(len(idle))
		idle = slices.DeleteFunc(idle, func(c candidate) bool {
			old := c.age*count >= ages
			if old {
				garbage, excess = append(garbage, c), excess-c.Size
			}
			return old
		})
	}
	m.reclaimed = m.releasePatiently(garbage) || m.reclaimed
}

// releaseOversize releases the stream's smallest oversize segment that would
// hold the request, or else enough of them, largest first. It reports whether it did.
func (m *miss) releaseOversize() bool {
	if m.torch.MaxSplitSize == 0 || m.kind == small || m.heap.pool.lockstep {
		return false
	}
	idle := slices.DeleteFunc(m.heap.idleSegments(nil), func(c candidate) bool { return !m.torch.oversize(c.Size) })
	slices.SortFunc(idle, func(x, y candidate) int { return cmp.Or(cmp.Compare(x.Size, y.Size), cmp.Compare(y.ID, x.ID)) })
	need := max(m.rounded, m.torch.MaxSplitSize)
	if i := slices.IndexFunc(idle, func(c candidate) bool { return c.Size >= need }); i >= 0 {
		idle = idle[i : i+1]
	}
	first := len(idle)
	for ; first > 0 && need > 0; first-- {
		need -= idle[first-1].Size
	}
	released := m.releasePatiently(idle[first:])
	m.reclaimed = m.reclaimed || released
	return released && need <= 0
}

// uncached reports whether n is pinned host memory that is too large to cache.
func (h *heap) uncached(n *node) bool {
	return h.alloc.parent != nil && h.policy == Torch && n.requested > cmp.Or(h.alloc.tuning.Load().torch.PinnedMaxCached, unlimited)
}

// releaseUncached releases the idle segments whose first block was such a one, other
// than the reserve. A segment's size would not tell: smaller blocks share large
// segments. It takes its own locks.
func (h *heap) releaseUncached() {
	reserve := h.alloc.tuning.Load().torch.PinnedReserve.RoundUp(h.alloc.info.Granularity)
	idle := h.idleSegments(nil)
	h.mu.Lock()
	idle = slices.DeleteFunc(idle, func(c candidate) bool { return !c.idle() || !h.uncached(c.first) || c.Size == reserve })
	h.mu.Unlock()
	if len(idle) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 0)
	defer cancel()
	h.alloc.release(ctx, idle, answered{}, new(obstacles))
}

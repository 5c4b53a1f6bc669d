package alloc

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"slices"

	"github.com/segalloc/segalloc/device"
)

const divisionBuckets = 16

// TorchSettings is PyTorch's tuning of its allocator, with the same meanings.
// Each zero field is PyTorch's default.
type TorchSettings struct {
	// LargeSegmentSize is the segment for requests from 1 to 10 MiB. It must exceed 10 MiB; the default is 20.
	LargeSegmentSize device.Size
	// MaxSplitSize is the size from which blocks are not split. It must be at least LargeSegmentSize.
	MaxSplitSize device.Size
	// MaxNonSplitRounding bounds the surplus in such a block. It is at least, and by default, LargeSegmentSize.
	MaxNonSplitRounding device.Size
	// GCThreshold is the part of the limit above which a miss first releases old idle segments.
	GCThreshold float64
	// RoundupDivisions[i] is the number of sizes, a power of two, that requests
	// from 2^i MiB up to twice that are rounded to. The ends serve all sizes beyond them.
	RoundupDivisions [divisionBuckets]int
	// ThrowOnOOM fails a request that would pass the limit at once, without emptying the cache.
	ThrowOnOOM bool

	// PinnedMaxRound is the size above which pinned host memory is not rounded to a power of two.
	PinnedMaxRound device.Size
	// PinnedMaxCached is the size above which it is neither rounded nor cached.
	PinnedMaxCached device.Size
	// PinnedReserve is the least size of its first segment.
	PinnedReserve device.Size
}

// The fields' names in a settings string.
const (
	keyLargeSegment  = "large_segment_size_mb"
	keyMaxSplit      = "max_split_size_mb"
	keyNonSplit      = "max_non_split_rounding_mb"
	keyGC            = "garbage_collection_threshold"
	keyDivisions     = "roundup_power2_divisions"
	keyThrow         = "throw_on_cudamalloc_oom"
	keyPinnedRound   = "pinned_max_round_threshold_mb"
	keyPinnedCached  = "pinned_max_cached_size_mb"
	keyPinnedReserve = "pinned_reserve_segment_size_mb"
)

// keys names the fields that are set.
func (t *TorchSettings) keys() (keys []string) {
	for key, set := range map[string]bool{
		keyLargeSegment: t.LargeSegmentSize != 0, keyMaxSplit: t.MaxSplitSize != 0, keyNonSplit: t.MaxNonSplitRounding != 0,
		keyGC: t.GCThreshold != 0, keyDivisions: t.RoundupDivisions != [divisionBuckets]int{}, keyThrow: t.ThrowOnOOM,
		keyPinnedRound: t.PinnedMaxRound != 0, keyPinnedCached: t.PinnedMaxCached != 0, keyPinnedReserve: t.PinnedReserve != 0,
	} {
		if set {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func (t *TorchSettings) validate() error {
	segment := t.largeSegment()
	sizes := []device.Size{segment, t.MaxSplitSize, t.MaxNonSplitRounding, t.PinnedMaxRound, t.PinnedMaxCached, t.PinnedReserve}
	switch {
	case slices.Min(sizes) < 0 || slices.Max(sizes) > maxRequest:
		return fmt.Errorf("the sizes in TorchSettings must be from 0 to %v", maxRequest)
	case segment <= smallestUnshared:
		return fmt.Errorf("%s is %v, and must be more than %v", keyLargeSegment, segment, smallestUnshared)
	case t.MaxSplitSize != 0 && t.MaxSplitSize < segment:
		return fmt.Errorf("%s is %v, and must be at least the large segment size, %v", keyMaxSplit, t.MaxSplitSize, segment)
	case t.MaxNonSplitRounding != 0 && t.MaxNonSplitRounding < segment:
		return fmt.Errorf("%s is %v, and must be at least the large segment size, %v", keyNonSplit, t.MaxNonSplitRounding, segment)
	case !(t.GCThreshold >= 0 && t.GCThreshold < 1):
		return fmt.Errorf("%s is %v, and must be between 0 and 1", keyGC, t.GCThreshold)
	case slices.ContainsFunc(t.RoundupDivisions[:], func(d int) bool { return d < 0 || d&(d-1) != 0 }):
		return fmt.Errorf("%s must be powers of two, or 0", keyDivisions)
	}
	return nil
}

func (t *TorchSettings) largeSegment() device.Size { return cmp.Or(t.LargeSegmentSize, sharedSegment) }

func (t *TorchSettings) oversize(size device.Size) bool {
	return t.MaxSplitSize != 0 && size >= t.MaxSplitSize
}

func floorPowerOfTwo(size device.Size) device.Size { return 1 << (bits.Len64(uint64(size)) - 1) }

func divisionBucket(size device.Size) int {
	return min(max(bits.Len64(uint64(size/device.MiB))-1, 0), divisionBuckets-1)
}

// round returns the size to look for on the device.
func (t *TorchSettings) round(size device.Size) device.Size {
	if d := device.Size(t.RoundupDivisions[divisionBucket(size)]); d > 1 && (size-1)/alignment >= d {
		return size.RoundUp(floorPowerOfTwo(size) / d)
	}
	return size
}

// roundPinned returns the size to look for in pinned host memory.
func (t *TorchSettings) roundPinned(size device.Size) device.Size {
	if size > cmp.Or(t.PinnedMaxRound, maxRequest) || size > cmp.Or(t.PinnedMaxCached, maxRequest) {
		return size
	}
	return floorPowerOfTwo(2*size - 1)
}

// accepts judges the best fit, the only candidate that PyTorch looks at.
func (t *TorchSettings) accepts(n *node, r request) bool {
	if t.oversize(r.rounded) {
		return n.size < r.rounded+cmp.Or(t.MaxNonSplitRounding, t.largeSegment())
	}
	return !t.oversize(n.size)
}

// collectGarbage releases the pool's older idle segments, until what is reserved is under the threshold.
func (m *miss) collectGarbage() {
	p := m.heap.pool
	m.mu.Lock()
	ceiling := m.ceiling()
	excess := m.reserved.All.Current - device.Size(m.torch.GCThreshold*float64(ceiling))
	m.mu.Unlock()
	if m.torch.GCThreshold == 0 || ceiling == unlimited || excess <= 0 || !p.isDefault() || m.capture != nil {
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
	if m.torch.MaxSplitSize == 0 || m.heap.pool.lockstep {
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
	return h.alloc.parent != nil && h.policy == Torch && n.size > cmp.Or(h.alloc.tuning.Load().torch.PinnedMaxCached, unlimited)
}

// releaseUncached releases what such blocks have left idle. It takes its own locks.
func (h *heap) releaseUncached() {
	most := cmp.Or(h.alloc.tuning.Load().torch.PinnedMaxCached, unlimited)
	idle := slices.DeleteFunc(h.idleSegments(nil), func(c candidate) bool { return c.Size <= most })
	ctx, cancel := context.WithTimeout(context.Background(), 0)
	defer cancel()
	h.alloc.release(ctx, idle, answered{}, new(obstacles))
}

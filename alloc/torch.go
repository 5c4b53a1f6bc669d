package alloc

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
)

const divisionBuckets = len(TorchSettings{}.RoundupDivisions)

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
	RoundupDivisions [16]int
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

// values returns the fields that are set, by key, as a settings string has them.
func (t *TorchSettings) values() map[string]string {
	values := map[string]string{}
	for key, size := range map[string]device.Size{
		keyLargeSegment: t.LargeSegmentSize, keyMaxSplit: t.MaxSplitSize, keyNonSplit: t.MaxNonSplitRounding,
		keyPinnedRound: t.PinnedMaxRound, keyPinnedCached: t.PinnedMaxCached, keyPinnedReserve: t.PinnedReserve,
	} {
		if size%device.MiB != 0 {
			values[key] = fmt.Sprintf("%dB", int64(size))
		} else if size != 0 {
			values[key] = fmt.Sprint(int64(size / device.MiB))
		}
	}
	if t.GCThreshold != 0 {
		values[keyGC] = strconv.FormatFloat(t.GCThreshold, 'f', -1, 64)
	}
	if t.ThrowOnOOM {
		values[keyThrow] = "True"
	}
	if d := t.RoundupDivisions[:]; slices.Min(d) != slices.Max(d) {
		items := make([]string, len(d))
		for i := range d {
			items[i] = fmt.Sprint(1<<i, ":", d[i])
		}
		values[keyDivisions] = "[" + strings.Join(items, ",") + "]"
	} else if d[0] != 0 {
		values[keyDivisions] = fmt.Sprint(d[0])
	}
	return values
}

// keys names the fields that are set.
func (t *TorchSettings) keys() []string { return slices.Sorted(maps.Keys(t.values())) }

// text returns the settings string that gives t.
func (t *TorchSettings) text() string {
	var pairs []string
	for key, value := range t.values() {
		pairs = append(pairs, key+":"+value)
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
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
	case slices.ContainsFunc(t.RoundupDivisions[:], func(d int) bool { return d < 0 || d > 1<<30 || d&(d-1) != 0 }):
		return fmt.Errorf("%s must be powers of two up to 2^30, or 0", keyDivisions)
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

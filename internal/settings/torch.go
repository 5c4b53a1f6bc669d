package settings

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

// These sizes are PyTorch's.
const (
	// SmallestUnshared is the size from which PyTorch gives a block a segment of its own.
	SmallestUnshared    = 10 * device.MiB
	defaultLargeSegment = 20 * device.MiB
	largestSize         = device.Size(1 << 60)
	divisionBuckets     = 16
)

// Torch is PyTorch's tuning. It has the fields of alloc.TorchSettings, which documents them and converts to it.
type Torch struct {
	LargeSegmentSize    device.Size
	MaxSplitSize        device.Size
	MaxNonSplitRounding device.Size
	GCThreshold         float64
	RoundupDivisions    [divisionBuckets]int
	ThrowOnOOM          bool

	PinnedMaxRound  device.Size
	PinnedMaxCached device.Size
	PinnedReserve   device.Size
}

// The keys of the fields.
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
func (t *Torch) values() map[string]string {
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
func (t *Torch) keys() []string { return slices.Sorted(maps.Keys(t.values())) }

// text returns the settings string that gives t.
func (t *Torch) text() string {
	var pairs []string
	for key, value := range t.values() {
		pairs = append(pairs, key+":"+value)
	}
	slices.Sort(pairs)
	return strings.Join(pairs, ",")
}

func (t *Torch) validate() error {
	segment := t.LargeSegment()
	sizes := []device.Size{segment, t.MaxSplitSize, t.MaxNonSplitRounding, t.PinnedMaxRound, t.PinnedMaxCached, t.PinnedReserve}
	switch {
	case slices.Min(sizes) < 0 || slices.Max(sizes) > largestSize:
		return fmt.Errorf("the sizes in TorchSettings must be from 0 to %v", largestSize)
	case segment <= SmallestUnshared:
		return fmt.Errorf("%s is %v, and must be more than %v", keyLargeSegment, segment, SmallestUnshared)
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

// resetAsPyTorchDoes clears the four fields that PyTorch clears before it reads a string.
func (t *Torch) resetAsPyTorchDoes() {
	t.MaxSplitSize, t.MaxNonSplitRounding = 0, 0
	t.GCThreshold = 0
	t.RoundupDivisions = [divisionBuckets]int{}
}

// LargeSegment returns the size of the segments that large blocks below [SmallestUnshared] share.
func (t *Torch) LargeSegment() device.Size { return cmp.Or(t.LargeSegmentSize, defaultLargeSegment) }

// Divisions returns into how many sizes the range from the power of two below size to the next is divided.
func (t *Torch) Divisions(size device.Size) int { return t.RoundupDivisions[divisionBucket(size)] }

func divisionBucket(size device.Size) int {
	return min(max(bits.Len64(uint64(size/device.MiB))-1, 0), divisionBuckets-1)
}

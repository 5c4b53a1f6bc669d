// Package shortage says why a request found no memory, from a summary of the segments at that moment.
// The allocator's error and the analysis of a snapshot both go by it, so that they give the same reason.
//
// Each byte that is reserved and is not in a live block is blamed on one cause. If those bytes together would
// have made room, the cause with the most bytes is the reason. Otherwise the memory is really full, unless
// other processes, or the live blocks of other pools, hold enough to have made room and a good part of the whole.
package shortage

import "github.com/segalloc/segalloc/device"

// Reason has the values of alloc.Reason, which documents them.
type Reason uint8

// The reasons.
const (
	Full Reason = iota
	Fragmented
	PendingFrees
	OtherPools
	OtherProcesses
	reasons
)

const (
	// Memory is really full if the live blocks and the request leave less than this part of the limit.
	// No allocator wastes less for long, so a better placement would only put the failure off.
	fullWithin = 50
	// Most failures are short of little, which nearly anyone could have spared. So when memory is full or
	// nearly so, another cause is blamed only if it has as much as this part of what is reserved.
	partNotable = 5
)

// Request is a request that failed.
type Request struct {
	Size  device.Size
	Short device.Size // So many more bytes would have served it.
	Limit device.Size // This is the most that could be reserved, whether a setting or the device decided that.
}

// Segment sums up a segment that has memory.
type Segment struct {
	Size               device.Size
	Allocated, Pending device.Size // These are the bytes in live blocks and in pending frees.
	OtherPool          bool        // It is not in the pool that the request was for.
	// HeldUp says that the segment would have been released, had a stream or a communicator let it.
	HeldUp bool
}

// Blame adds up the segments under the limit that was reached. The zero Blame is ready.
type Blame struct {
	// Allocated and Pending are the sums over all the segments.
	Allocated, Pending device.Size
	// Elsewhere is the part of Allocated that is in other pools.
	Elsewhere device.Size

	bytes [reasons]device.Size
}

// Add counts a segment.
func (b *Blame) Add(s Segment) {
	b.Allocated += s.Allocated
	b.Pending += s.Pending
	switch {
	case s.OtherPool:
		b.Elsewhere += s.Allocated
		b.bytes[PendingFrees] += s.Pending
		b.bytes[OtherPools] += s.Size - s.Allocated - s.Pending
	case s.HeldUp, s.Allocated == 0 && s.Pending > 0:
		b.bytes[PendingFrees] += s.Size
	default:
		b.bytes[PendingFrees] += s.Pending
		b.bytes[Fragmented] += s.Size - s.Allocated - s.Pending
	}
}

// BeyondContext returns the part of the bytes outside an allocator that is more than any process needs for its context.
func BeyondContext(outside, capacity device.Size) device.Size {
	context := max(capacity/64, min(capacity/8, device.GiB))
	return max(outside-context, 0)
}

// TakenByOthers returns the part of the bytes outside an allocator that other processes are to blame for.
// The list of those processes is used if it is known and says how much they use.
func TakenByOthers(outside, capacity device.Size, processes []device.Process, known bool) device.Size {
	var used device.Size
	for _, p := range processes {
		used += p.Used
	}
	if known && (len(processes) == 0 || used > 0) {
		return min(used, outside)
	}
	return BeyondContext(outside, capacity)
}

// WithinLimit returns the part of what others have taken that an allocator could have had,
// given the bytes that it did get and its own limit, which is 0 if it has none.
func WithinLimit(taken, got, limit device.Size) device.Size {
	if limit == 0 {
		return taken
	}
	return min(taken, max(limit-got, 0))
}

// AddOutside counts the bytes that others have taken.
func (b *Blame) AddOutside(taken device.Size) { b.bytes[OtherProcesses] = taken }

// TooMuch reports whether so many bytes of live blocks leave too little of a limit for any placement to work.
func TooMuch(live, limit device.Size) bool { return live > limit-limit/fullWithin }

func (b *Blame) unused() device.Size {
	return b.bytes[Fragmented] + b.bytes[PendingFrees] + b.bytes[OtherPools]
}

// IsFull reports whether the live blocks left no room for r, however they were placed.
func (b *Blame) IsFull(r Request) bool {
	need := b.Allocated + r.Size
	if need > r.Limit || b.unused() < r.Short {
		return true
	}
	// One large request can take nearly the whole limit, and fail only because much of it is unused.
	return TooMuch(need, r.Limit) && b.unused() < b.notable()
}

func (b *Blame) notable() device.Size { return max((b.Allocated+b.unused())/partNotable, 1) }

// Reason returns why r failed.
func (b *Blame) Reason(r Request) Reason {
	if !b.IsFull(r) {
		largest := Fragmented
		for reason := Fragmented; reason < reasons; reason++ {
			if b.bytes[reason] > b.bytes[largest] {
				largest = reason
			}
		}
		return largest
	}
	outside := b.bytes[OtherProcesses]
	switch {
	case outside >= b.notable() && b.unused()+outside >= r.Short:
		return OtherProcesses
	case b.Elsewhere >= b.notable() && b.unused()+outside+b.Elsewhere >= r.Short:
		return OtherPools
	}
	return Full
}

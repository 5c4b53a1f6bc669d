// Package oom works out why a request found no memory, from a summary of the segments at that moment.
//
// Each byte that is reserved and is not in a live block of the pool is blamed on one cause. If those bytes
// together would not have made room, the memory is really full. Otherwise the cause with the most bytes is the reason.
package oom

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

	bytes         [reasons]device.Size
	liveElsewhere device.Size // This is in the live blocks of other pools.
}

// Add counts a segment.
func (b *Blame) Add(s Segment) {
	b.Allocated += s.Allocated
	b.Pending += s.Pending
	switch {
	case s.OtherPool:
		b.liveElsewhere += s.Allocated
		b.bytes[OtherPools] += s.Size - s.Allocated
	case s.HeldUp:
		b.bytes[PendingFrees] += s.Size
	default:
		b.bytes[PendingFrees] += s.Pending
		b.bytes[Fragmented] += s.Size - s.Allocated - s.Pending
	}
}

// contextDivisor gives the part of a device that any process needs for its context, and that is blamed on nobody.
const contextDivisor = 64

// AddOutside counts the bytes that are taken outside the allocator, on a device of the given capacity.
// The list of other processes is used if it is known and says how much they use.
func (b *Blame) AddOutside(outside, capacity device.Size, processes []device.Process, known bool) {
	var used device.Size
	for _, p := range processes {
		used += p.Used
	}
	if known && (len(processes) == 0 || used > 0) {
		b.bytes[OtherProcesses] = min(used, outside)
	} else {
		b.bytes[OtherProcesses] = max(outside-capacity/contextDivisor, 0)
	}
}

// Reason returns why a request was so many bytes short. The live blocks of other pools count only if nothing else explains it.
func (b *Blame) Reason(short device.Size) Reason {
	var sum device.Size
	largest := Full
	for reason, bytes := range b.bytes {
		sum += bytes
		if bytes > b.bytes[largest] {
			largest = Reason(reason)
		}
	}
	switch {
	case sum >= short:
		return largest
	case sum+b.liveElsewhere >= short:
		return OtherPools
	}
	return Full
}

package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	mostPinning = 32 // blocks in OOMError.Pinning

	// Up to this part of a device is taken for what any process needs, and blamed on nobody.
	contextShare = 64
)

// explain describes a request that needed a new segment of the given size. It takes its own locks.
func (p *Pool) explain(size, segment device.Size, cause error) *OOMError {
	a := p.alloc
	segment = min(segment, maxRequest)
	e := &OOMError{Device: a.info, Pool: p.name, Requested: size, Cause: cause}
	free, err := a.dev.Available()
	if e.DeviceFree = free; err != nil {
		e.DeviceFree, e.Cause = 0, errors.Join(cause, fmt.Errorf("asking for the device's free memory: %w", err))
	}

	a.lockAll()
	own, shared := p.room()
	counted := &a.account
	if e.PoolLimit = segment > own; e.PoolLimit {
		counted, e.Limit = &p.account, p.limit
	} else if a.ceiling() != unlimited {
		e.Limit = a.ceiling()
	}
	e.Reserved = counted.reserved.All.Current
	blame := p.survey(e, counted)
	if a.parent == nil && err == nil {
		e.Outside = max(a.info.Capacity-free-a.reserved.All.Current, 0)
	}
	e.Pinning = p.pinning()
	a.unlockAll()

	short := segment - min(own, shared)
	if e.PoolLimit {
		short = segment - own
	} else if short <= 0 {
		short, blame.of[OtherProcesses] = max(segment-e.DeviceFree, 1), a.takenByOthers(e)
	}
	// Bytes that could have held the block itself need not add up to a segment.
	e.Reason = blame.verdict(min(short, size))
	return e
}

// shares is the memory that each reason accounts for.
type shares struct {
	of        [OtherProcesses + 1]device.Size
	elsewhere device.Size // in the live blocks of other pools
}

// verdict returns why a request was so many bytes short.
func (s *shares) verdict(short device.Size) Reason {
	var sum device.Size
	largest := Full
	for reason, bytes := range s.of {
		if sum += bytes; bytes > s.of[largest] {
			largest = Reason(reason)
		}
	}
	switch {
	case sum >= short:
		return largest
	case sum+s.elsewhere >= short:
		return OtherPools
	}
	return Full
}

// survey fills in e's figures, and returns the bytes that each reason accounts for. It needs every lock.
func (p *Pool) survey(e *OOMError, counted *account) (blame shares) {
	a := p.alloc
	for _, h := range counted.heaps {
		for n := range h.nodes {
			if !n.seg.backed {
				continue
			}
			reason := Full
			switch {
			case n.state == snapshot.Allocated:
				if e.Allocated += n.size; h.pool != p {
					blame.elsewhere += n.size
				}
			case n.state == snapshot.PendingFree:
				e.Pending, reason = e.Pending+n.size, PendingFrees
			case n.whole() && !p.anchored() && !p.lockstep && (e.Cause != nil || a.captures > 0):
				reason = PendingFrees // it would have been released, had its stream or a communicator let it
			default:
				reason = Fragmented
			}
			if h.pool == p && reason != Full {
				blame.of[reason] += n.size
			}
		}
	}
	e.Cached = e.Reserved - e.Allocated - e.Pending
	for _, seg := range a.releasing {
		if seg.pool == p && seg.backed {
			blame.of[PendingFrees] += seg.Size
		}
	}
	for _, other := range a.pools {
		if reserved := other.reserved.All.Current; other != p && reserved > 0 {
			e.Pools = append(e.Pools, PoolUse{other.name, reserved, other.bytes(allocatedBytes)})
		}
	}
	slices.SortStableFunc(e.Pools, func(x, y PoolUse) int { return cmp.Compare(y.Reserved, x.Reserved) })
	blame.of[OtherPools] = e.Reserved - p.reserved.All.Current - blame.elsewhere
	return blame
}

// pinning returns the live blocks that are no more than three times the free space
// in their segments, from the segments with the most of it. It needs every lock.
func (p *Pool) pinning() (list []BlockInfo) {
	type pinned struct {
		*segment
		free device.Size
	}
	var segments []pinned
	for _, seg := range p.segments() {
		s := pinned{segment: seg}
		for n := seg.first; n != nil && seg.backed; n = n.next {
			if n.state == snapshot.Inactive {
				s.free += n.size
			}
		}
		segments = append(segments, s)
	}
	slices.SortStableFunc(segments, func(x, y pinned) int { return cmp.Compare(y.free, x.free) })
	for _, s := range segments {
		for n, named := s.first, 0; n != nil && named < mostNamed && len(list) < mostPinning; n = n.next {
			if n.state == snapshot.Allocated && n.size/3 <= s.free {
				list, named = append(list, n.info()), named+1
			}
		}
	}
	return list
}

// takenByOthers fills in e.Processes where it can, and returns the bytes to blame on them.
func (a *Allocator) takenByOthers(e *OOMError) device.Size {
	if a.config.processes != nil {
		if others, err := a.config.processes(a.info); err == nil {
			var sum device.Size
			for _, p := range others {
				sum += p.Used
			}
			e.Processes = slices.SortedStableFunc(slices.Values(others), func(x, y device.Process) int { return cmp.Compare(y.Used, x.Used) })
			if len(others) == 0 || sum > 0 {
				return min(sum, e.Outside)
			}
		}
	}
	return max(e.Outside-a.info.Capacity/contextShare, 0)
}

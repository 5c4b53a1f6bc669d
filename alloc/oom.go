package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Reason is why a request found no memory.
type Reason uint8

// The reasons. Where several of the last four apply, it is the one that accounts for the most memory.
const (
	Full           Reason = iota // live blocks leave no room, however they were placed
	Fragmented                   // the pool has the bytes cached, in pieces or on other streams
	PendingFrees                 // the pool has them in frees that wait for other streams, collectives or graphs
	OtherPools                   // other pools hold them
	OtherProcesses               // other processes have taken them
)

// String returns words such as "really full".
func (r Reason) String() string {
	names := [...]string{"really full", "fragmented", "waiting on frees", "held by another pool", "taken by other processes"}
	if int(r) >= len(names) {
		return fmt.Sprintf("Reason(%d)", uint8(r))
	}
	return names[r]
}

// BlockInfo describes a block in a report.
type BlockInfo struct {
	Ptr     device.Ptr
	Size    device.Size // as requested
	Segment Segment
	Label   string
	Frames  []trace.Frame // where it was allocated, if stacks are recorded
}

// String formats b with its label and the place of its allocation, where those are known.
func (b BlockInfo) String() string {
	text := Block{ptr: b.Ptr, size: b.Size}.String()
	if b.Label != "" {
		text += fmt.Sprintf(" %q", b.Label)
	}
	if len(b.Frames) > 0 {
		text += " from " + b.Frames[0].String()
	}
	return text
}

// sighting is a BlockInfo whose stack has not been looked up, which is too slow to do under a lock.
type sighting struct {
	BlockInfo
	stack trace.Stack
}

// sight needs the heap's lock.
func (n *node) sight() sighting {
	s := sighting{BlockInfo: BlockInfo{Ptr: n.ptr, Size: n.requested, Segment: n.seg.Segment, Label: n.note.labelName()}}
	if n.note != nil {
		s.stack = n.note.stack
	}
	return s
}

func (s sighting) info() BlockInfo {
	s.Frames = callerFrames(s.stack)
	return s.BlockInfo
}

// PoolUse is the memory of one pool.
type PoolUse struct {
	Name                string
	Reserved, Allocated device.Size
}

// OOMError is an allocation that failed for want of memory.
type OOMError struct {
	Device    device.Info
	Pool      string
	Requested device.Size
	Reason    Reason

	// Limit is the cap that counts, and 0 if there is none. If it is the pool's own,
	// PoolLimit is true, and the four figures after it are the pool's alone.
	Limit     device.Size
	PoolLimit bool
	Reserved  device.Size // in segments: the sum of the next three
	Allocated device.Size // in live blocks
	Pending   device.Size // in blocks that are freed, but that other work may still touch
	Cached    device.Size // free

	DeviceFree device.Size // taken by nobody; 0 if the device would not say
	Outside    device.Size // taken, but not by this allocator: contexts, libraries and other processes

	// Pinning lists live blocks that keep the pool's emptiest segments from being released, the worst first.
	Pinning []BlockInfo
	// Pools lists the other pools that hold memory, largest first.
	Pools []PoolUse
	// Processes lists the others on the device, if [WithProcesses] was given and the device ran out.
	Processes []device.Process

	// Cause, if not nil, is why some memory could not be released:
	// a [*BusyError], or a driver call that failed.
	Cause error
}

func (e *OOMError) Error() string {
	var b strings.Builder
	host := e.Pool == HostPoolName
	fmt.Fprintf(&b, "%v on %v: cannot allocate %v", ErrOutOfMemory, e.Device, e.Requested)
	if e.Pool != DefaultPoolName {
		fmt.Fprintf(&b, " in pool %q", e.Pool)
	}
	if e.PoolLimit {
		fmt.Fprintf(&b, " under the pool's limit of %v", e.Limit)
	} else if e.Limit > 0 {
		fmt.Fprintf(&b, " under a limit of %v", e.Limit)
	}
	fmt.Fprintf(&b, ": %v%s; %v live, %v cached", e.Reason, e.detail(), e.Allocated, e.Cached)
	if e.Pending > 0 {
		fmt.Fprintf(&b, ", %v waiting to be freed", e.Pending)
	}
	if !host {
		fmt.Fprintf(&b, "; the device has %v free of %v", e.DeviceFree, e.Device.Capacity)
	}
	if e.Cause != nil {
		fmt.Fprintf(&b, "; %v", e.Cause)
	}
	return b.String()
}

// detail names the culprits.
func (e *OOMError) detail() string {
	var parts []string
	switch e.Reason {
	case Fragmented:
		for _, b := range e.Pinning {
			parts = append(parts, fmt.Sprintf("%v pins a segment of %v", b, b.Segment.Size))
		}
	case OtherPools:
		for _, p := range e.Pools {
			parts = append(parts, fmt.Sprintf("%q has %v, of which %v live", p.Name, p.Reserved, p.Allocated))
		}
	case OtherProcesses:
		for _, p := range e.Processes {
			parts = append(parts, fmt.Sprintf("%s has %v", strings.TrimSpace(fmt.Sprint("process ", p.PID, " ", p.Name)), p.Used))
		}
		if len(parts) == 0 {
			return fmt.Sprintf(" or libraries (%v is in use outside this allocator)", e.Outside)
		}
	case Full, PendingFrees:
	}
	if len(parts) == 0 {
		return ""
	}
	if len(parts) > mostNamed {
		parts = append(parts[:mostNamed], fmt.Sprint(len(parts)-mostNamed, " more"))
	}
	return " (" + strings.Join(parts, "; ") + ")"
}

// Is reports whether target is [ErrOutOfMemory].
func (e *OOMError) Is(target error) bool { return target == ErrOutOfMemory }

// Unwrap returns the cause.
func (e *OOMError) Unwrap() error { return e.Cause }

const (
	mostNamed   = 4  // culprits in a message
	mostPinning = 32 // blocks in OOMError.Pinning

	// Up to this part of a device is taken for what any process needs, and blamed on nobody.
	contextShare = 64
)

// explain describes a request that needed a new segment of the given size. It takes its own locks.
func (p *Pool) explain(size, segment device.Size, cause error) *OOMError {
	a := p.alloc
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
	pinning := p.pinning()
	a.unlockAll()

	for _, s := range pinning {
		e.Pinning = append(e.Pinning, s.info())
	}
	short := segment - min(own, shared)
	if e.PoolLimit {
		short = segment - own
	} else if short <= 0 {
		short, blame[OtherProcesses] = max(segment-e.DeviceFree, 1), a.takenByOthers(e)
	}
	var sum device.Size
	for reason, bytes := range blame {
		if sum += bytes; bytes > blame[e.Reason] {
			e.Reason = Reason(reason)
		}
	}
	if sum < short {
		e.Reason = Full
	}
	return e
}

// survey fills in e's figures, and returns the bytes that each reason accounts for. It needs every lock.
func (p *Pool) survey(e *OOMError, counted *account) (blame [OtherProcesses + 1]device.Size) {
	a := p.alloc
	for _, h := range counted.heaps {
		for n := range h.nodes {
			if !n.seg.backed {
				continue
			}
			reason := Full
			switch {
			case n.state == snapshot.Allocated:
				e.Allocated += n.size
			case n.state == snapshot.PendingFree:
				e.Pending, reason = e.Pending+n.size, PendingFrees
			case n.whole() && !p.anchored() && !p.lockstep && (e.Cause != nil || a.captures > 0):
				reason = PendingFrees // it would have been released, had its stream or a communicator let it
			default:
				reason = Fragmented
			}
			if h.pool == p && reason != Full {
				blame[reason] += n.size
			}
		}
	}
	e.Cached = e.Reserved - e.Allocated - e.Pending
	for _, seg := range a.releasing {
		if seg.pool == p && seg.backed {
			blame[PendingFrees] += seg.Size
		}
	}
	for _, other := range a.pools {
		if reserved := other.reserved.All.Current; other != p && reserved > 0 {
			e.Pools = append(e.Pools, PoolUse{other.name, reserved, other.bytes(allocatedBytes)})
		}
	}
	slices.SortStableFunc(e.Pools, func(x, y PoolUse) int { return cmp.Compare(y.Reserved, x.Reserved) })
	blame[OtherPools] = e.Reserved - p.reserved.All.Current
	return blame
}

// pinning returns the live blocks that are smaller than the free space in their
// segments, from the segments with the most of it. It needs every lock.
func (p *Pool) pinning() (list []sighting) {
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
			if n.state == snapshot.Allocated && n.size <= s.free {
				list, named = append(list, n.sight()), named+1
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
			if e.Processes = others; len(others) == 0 || sum > 0 {
				return min(sum, e.Outside)
			}
		}
	}
	return max(e.Outside-a.info.Capacity/contextShare, 0)
}

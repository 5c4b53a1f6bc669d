package alloc

import (
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/shortage"
)

// Reason is why a request found no memory.
type Reason uint8

// The reasons. Memory is full if the cache could not have made room; or if the live blocks and the request come to over
// 98% of the limit, and under a fifth of what is reserved is unused. If it is not full, the reason is the one that accounts
// for the most memory. If it is, the reason is other processes, or the live blocks of other pools, where they hold enough
// to make room and a fifth as much as is reserved.
const (
	Full           = Reason(shortage.Full)           // live blocks leave no room, however they were placed
	Fragmented     = Reason(shortage.Fragmented)     // the pool has the bytes cached, in pieces or on other streams
	PendingFrees   = Reason(shortage.PendingFrees)   // they are in frees that wait for other streams, collectives or graphs
	OtherPools     = Reason(shortage.OtherPools)     // other pools hold them
	OtherProcesses = Reason(shortage.OtherProcesses) // other processes have taken them
)

// String returns words such as "really full".
func (r Reason) String() string {
	names := [...]string{"really full", "fragmented", "waiting on frees", "held by another pool", "taken by other processes"}
	if int(r) >= len(names) {
		return fmt.Sprintf("Reason(%d)", uint8(r))
	}
	return names[r]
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

	// ScopeLimit says that Limit is that of the scope labelled Scope. Allocated is then that scope's bytes, and no other figure is set.
	ScopeLimit bool
	Scope      string

	// Tainted is the part of Pending that failed collectives have used. It comes back once no peer can write to it.
	Tainted device.Size

	DeviceFree device.Size // taken by nobody; 0 if the device would not say
	Outside    device.Size // taken, but not by this allocator: contexts, libraries and other processes

	// Pinning lists live blocks that keep the pool's emptiest segments from being released, the worst first.
	Pinning []BlockInfo
	// Pools lists the other pools that hold memory, largest first.
	Pools []PoolUse
	// Processes lists the others on the device, largest first, if [WithProcesses] was given and the device ran out.
	Processes []device.Process

	// Cause, if not nil, is why some memory could not be released:
	// a [*BusyError], or a driver call that failed.
	Cause error

	// Dump is the file that holds a snapshot of this failure, if package dump has written one.
	Dump string
}

func (e *OOMError) Error() string {
	if e.ScopeLimit {
		return fmt.Sprintf("%v on %v: no room for %v in scope %q under its limit of %v; %v live", ErrOutOfMemory, e.Device, e.Requested, e.Scope, e.Limit, e.Allocated)
	}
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
	if e.Tainted > 0 {
		fmt.Fprintf(&b, ", of which %v is in blocks of failed work that a peer may still write to", e.Tainted)
	}
	if !host {
		fmt.Fprintf(&b, "; the device has %v free of %v", e.DeviceFree, e.Device.Capacity)
	}
	if e.Cause != nil {
		fmt.Fprintf(&b, "; %v", e.Cause)
	}
	if e.Dump != "" {
		fmt.Fprintf(&b, "; a snapshot is in %s", e.Dump)
	}
	return b.String()
}

// mostNamed bounds the culprits in a message.
const mostNamed = 4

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

// Package lease is how package hooks keeps a segment mapped for as long as a communicator has it registered.
//
// The allocator offers each segment to each [Watcher] as a [Lease]. A lease goes through these states:
//
//	offered --Claim--> claimed --Release--> ended
//	   |                  \--Abandon--> abandoned --EndIfAbandoned--> ended
//	   \--Lapse--> ended
//
// When the allocator wants a segment unmapped, the offers that nobody has claimed lapse, so a watcher
// that is behind holds nothing up. The claimed leases are recalled, and the last release unmaps the segment.
package lease

import (
	"context"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Segment has the fields of alloc.Segment, which converts to and from it.
type Segment struct {
	ID     snapshot.SegmentID
	Device int
	Addr   device.Ptr
	Size   device.Size
	Pool   string
}

// Watcher is told of every segment in the pools that it takes.
type Watcher interface {
	// Offer tells of a segment, before any block of a new one is handed out.
	// It runs under the allocator's lock, so it must only queue the lease.
	Offer(*Lease)
	// Flush follows the offer of a new segment, with no lock held.
	// The allocation waits for it, so it must bound its own waits.
	Flush()
	// Recall asks for a claimed lease to be released.
	// It runs under the allocator's lock, so it must only queue the lease.
	Recall(*Lease)
	// Ready reports, by the end of ctx, whether a recall would be served soon.
	// While it would not, the segments that the watcher has claimed stay in the cache.
	Ready(ctx context.Context) bool
	// Needs reports, without waiting, whether unfinished work would hold up the recall of a claimed lease,
	// although no block in the segment is in use. The segment then stays in the cache. It is called with no lock held.
	Needs(*Lease) bool
}

// PoolFilter says which pools a watcher takes without naming them. No filter takes a pool that is by invitation.
type PoolFilter uint8

// The filters.
const (
	AllPools PoolFilter = iota
	NoPools
)

// Holder is a watcher, with what the allocator knows of it. It is safe for concurrent use.
type Holder struct {
	Watcher
	// Name is what errors call the watcher.
	Name string

	openSeeds atomic.Int64
	destroyed atomic.Bool
}

// Seeding reports whether the watcher is busy claiming the segments that were there before it.
// That can take long, so no wait that only saves memory is made for such a watcher.
func (h *Holder) Seeding() bool {
	if h.openSeeds.Load() == 0 {
		return false
	}
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return !h.Ready(ended)
}

// MarkDestroyed records that what stood behind the watcher is gone, and remembers no addresses.
func (h *Holder) MarkDestroyed() { h.destroyed.Store(true) }

// Destroyed reports whether MarkDestroyed has been called.
func (h *Holder) Destroyed() bool { return h.destroyed.Load() }

// State is how far a lease has got.
type State uint32

// The states.
const (
	Offered State = iota
	Claimed
	Abandoned
	Ended
)

// Lease is one watcher's right to keep one segment mapped. It is safe for concurrent use.
type Lease struct {
	holder   *Holder
	segment  Segment
	seed     bool
	released func()
	state    atomic.Uint32
}

// New returns a lease that is on offer. It is a seed if the segment was there before
// the watcher asked for it. [Lease.Release] calls released, on the watcher's goroutine.
func New(holder *Holder, segment Segment, seed bool, released func()) *Lease {
	if seed {
		holder.openSeeds.Add(1)
	}
	return &Lease{holder: holder, segment: segment, seed: seed, released: released}
}

// Holder returns the watcher that the lease was offered to.
func (l *Lease) Holder() *Holder { return l.holder }

// Segment returns the segment.
func (l *Lease) Segment() Segment { return l.segment }

// State returns the lease's state.
func (l *Lease) State() State { return State(l.state.Load()) }

// Ended reports whether the offer has lapsed or the lease has been released.
func (l *Lease) Ended() bool { return l.State() == Ended }

// Claim keeps the segment mapped until Release. It reports false if the offer has lapsed.
func (l *Lease) Claim() bool { return l.answer(Claimed) }

// Lapse ends a lease that is still on offer, and reports whether it was.
func (l *Lease) Lapse() bool { return l.answer(Ended) }

func (l *Lease) answer(to State) bool {
	wasOffered := l.state.CompareAndSwap(uint32(Offered), uint32(to))
	if wasOffered && l.seed {
		l.holder.openSeeds.Add(-1)
	}
	return wasOffered
}

// Release ends the lease. The last release of a recalled segment unmaps it, on
// the caller's goroutine. It must not be called from Offer or Recall.
func (l *Lease) Release() {
	l.Lapse()
	l.state.Store(uint32(Ended))
	l.released()
}

// Abandon says that a claimed lease will never be released. The segment stays
// mapped until the allocator closes, and nothing waits for it.
func (l *Lease) Abandon() { l.state.CompareAndSwap(uint32(Claimed), uint32(Abandoned)) }

// EndIfAbandoned ends a lease that has been abandoned, and reports whether it had been.
func (l *Lease) EndIfAbandoned() bool {
	return l.state.CompareAndSwap(uint32(Abandoned), uint32(Ended))
}

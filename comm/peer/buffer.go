package peer

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/poll"
	"github.com/segalloc/segalloc/internal/share"
)

// Buffer is one rank's view of the blocks given to [Map]. It is safe for
// concurrent use. Close it before its communicator.
type Buffer struct {
	group      group
	rank       int
	name       string
	alloc      *alloc.Allocator
	sharer     device.Sharer // nil if the device cannot share memory
	block      alloc.Block
	hold       *alloc.Hold
	source     *failure.Source // stands for the permutes
	readSource *failure.Source // stands for the holds of Work.earlierReads
	layout     *layout
	stream     *alloc.Stream
	signaler   device.Signaler // stream, if it can write and await counters
	served     []*net.UnixConn // the connections by which peers in other processes see that this one lives
	detect     atomic.Bool

	turn      chan struct{} // full while a permute is being enqueued, and for good once closing
	seq       uint64        // of the last permute
	after     device.Event  // orders stream after the caller's
	events    []device.Event
	skipReady bool // set by a test, to show what the step is for

	alive      context.Context // ends, under mu, with why the buffer cannot be used
	end        context.CancelCauseFunc
	beginClose func()
	closing    chan struct{}
	closed     chan struct{}
	outcome    error // of closing

	mu         sync.Mutex      // the holder of turn may read page and peers without it
	failure    *permuteFailure // nil until a permute has failed
	page       *signalPage     // nil if the device has no counters
	peers      []remote        // by rank
	unfinished []*Work         // oldest first
	freeEvents []device.Event
	failedAt   time.Time
}

// remote is what this rank has of another.
type remote struct {
	memory share.Span    // zero outside the domain
	page   *signalPage   // nil unless transfers go by copy
	conn   *net.UnixConn // to the other process, whose death ends it
	gone   bool          // conn has ended
}

func newBuffer(g group, block alloc.Block) *Buffer {
	b := &Buffer{
		group: g, rank: g.Rank(), name: fmt.Sprintf("peer buffer %v", block.Ptr()), alloc: g.Allocator(), block: block,
		peers: make([]remote, g.Size()),
		turn:  make(chan struct{}, 1), closing: make(chan struct{}), closed: make(chan struct{}),
	}
	b.sharer, _ = b.alloc.Device().(device.Sharer)
	b.source, b.readSource = new(failure.Source), new(failure.Source)
	b.hold = alloc.NewExportHold(b.name)
	b.alive, b.end = context.WithCancelCause(context.Background())
	return b
}

func (b *Buffer) has(rank int) bool { return rank >= 0 && rank < len(b.peers) }

// Domain returns, in rising order, the ranks whose blocks are mapped here, this one
// included. They all get the same list.
func (b *Buffer) Domain() (ranks []int) {
	for rank := range b.peers {
		if rank == b.rank || b.Route(rank) != 0 {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Route returns how another rank's block came here, or 0 if it did not.
func (b *Buffer) Route(rank int) device.Route {
	if !b.has(rank) {
		return 0
	}
	return b.layout.route(b.rank, rank)
}

// Copies reports whether transfers to and from another rank go by copy, and not through the communicator.
func (b *Buffer) Copies(rank int) bool { return b.has(rank) && b.layout.copies(b.rank, rank) }

// Memory returns where this device sees the block of a rank in the domain, and its
// size. The address is good until Close, even after a failure. To order work on it
// against the owner's is the caller's job.
func (b *Buffer) Memory(rank int) (device.Ptr, device.Size, error) {
	if rank != b.rank && b.Route(rank) == 0 {
		return 0, 0, fmt.Errorf("%s: %w", b.name, invalid("rank %d is not in the domain", rank))
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case poll.IsClosed(b.closing):
		return 0, 0, errClosed
	case rank == b.rank:
		return b.block.Ptr(), b.block.Size(), nil
	}
	c := b.layout.ranks[rank]
	return b.peers[rank].memory.Start().Add(c.Offset), c.Size, nil
}

// DetectStuck switches the stuck-copy detector, for the permutes that follow. With it, a timeout is a [*StuckError], which
// names the permute, the pair and the [Stage]. The ranks that share counters get that error too. So does this rank's timeout in a
// collective, if the permute has used half its own time. After another failure, such a permute's stage is in the error's text.
//
// Switch it on at both ends, since only the sender can mark the start of a copy. It costs one more counter write a copy.
func (b *Buffer) DetectStuck(on bool) { b.detect.Store(on) }

// Err returns nil while the buffer can be used, and after that, why not.
func (b *Buffer) Err() error { return b.poll() }

// event returns an event that no unfinished work has. It needs the turn.
func (b *Buffer) event() (device.Event, error) {
	b.mu.Lock()
	if n := len(b.freeEvents) - 1; n >= 0 {
		defer b.mu.Unlock()
		e := b.freeEvents[n]
		b.freeEvents = b.freeEvents[:n]
		return e, nil
	}
	b.mu.Unlock()
	e, err := b.alloc.Device().NewEvent()
	if err == nil {
		b.events = append(b.events, e)
	}
	return e, err
}

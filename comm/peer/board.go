package peer

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// board is one rank's counters, as this rank has mapped them.
type board struct {
	ptr device.Ptr
	*header
	lanes []lane // by rank
}

type header struct {
	finished atomic.Uint64 // by the stream: the last permute that has ended

	state                atomic.Uint64 // set last
	seq, from, to, stage atomic.Uint64 // of stateStuck
	dead                 atomic.Uint64 // of stateBereaved: a rank
	told                 atomic.Uint64 // 1 once its communicator has failed too
}

// The states of a rank. From stateFailed on, its streams may have been freed early.
const (
	stateOpen    = iota
	stateLeaving // in good order
	stateFailed
	stateStuck
	stateBereaved
)

// lane is what a board's owner tells one other rank. All but offset and size are numbers of permutes.
type lane struct {
	// As its receiver.
	offset, size atomic.Uint64 // where the bytes go; they stay until the other has sent
	posted       atomic.Uint64 // by the host: ready is enqueued
	ready        atomic.Uint64 // by the stream

	// As its sender.
	watched       atomic.Uint64 // by the host: started is enqueued
	sent          atomic.Uint64 // by the host: done is enqueued
	started, done atomic.Uint64 // by the stream
}

// never is beyond the number of any permute.
const never = 1 << 62

func boardSize(ranks int) device.Size {
	return device.Size(unsafe.Sizeof(header{}) + uintptr(ranks)*unsafe.Sizeof(lane{}))
}

// viewBoard takes over the host mapping at p, even when it fails.
func viewBoard(dev device.Sharer, p device.Ptr, ranks int) (*board, error) {
	bytes, err := dev.HostBytes(p, boardSize(ranks))
	if err != nil {
		return nil, errors.Join(err, dev.UnmapHost(p))
	}
	lanes := (*lane)(unsafe.Pointer(&bytes[unsafe.Sizeof(header{})]))
	return &board{p, (*header)(unsafe.Pointer(&bytes[0])), unsafe.Slice(lanes, ranks)}, nil
}

func (b *board) reset() {
	*b.header = header{}
	clear(b.lanes)
}

// address returns the device's address of a counter of b's.
func (b *board) address(counter *atomic.Uint64) device.Ptr {
	return b.ptr + device.Ptr(uintptr(unsafe.Pointer(counter))-uintptr(unsafe.Pointer(b.header)))
}

// nobody stands for no rank.
const nobody = -1

// notice is what a rank that has failed tells the machine's others.
type notice struct {
	stuck *StuckError
	dead  int // a rank, or nobody
}

func (h *header) post(n notice) {
	switch {
	case n.dead != nobody:
		h.dead.Store(uint64(n.dead))
		h.state.Store(stateBereaved)
	case n.stuck != nil:
		h.seq.Store(n.stuck.Sequence)
		h.from.Store(uint64(n.stuck.Pair.From))
		h.to.Store(uint64(n.stuck.Pair.To))
		h.stage.Store(uint64(n.stuck.Stage))
		h.state.Store(stateStuck)
	default:
		h.state.Store(stateFailed)
	}
}

func (h *header) read() (n notice, failed bool) {
	state := h.state.Load()
	n.dead = nobody
	switch state {
	case stateBereaved:
		n.dead = int(h.dead.Load())
	case stateStuck:
		n.stuck = &StuckError{h.seq.Load(), comm.Pair{From: int(h.from.Load()), To: int(h.to.Load())}, Stage(h.stage.Load())}
	}
	return n, state >= stateFailed
}

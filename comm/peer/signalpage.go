package peer

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// signalPage is one rank's counters, as this rank has mapped them.
type signalPage struct {
	ptr device.Ptr
	*header
	pairs []pairCounters // by rank
}

// header has the counters of a signal page that concern all ranks.
type header struct {
	finished atomic.Uint64 // by the stream: the last permute that has ended

	state                atomic.Uint64 // set last
	seq, from, to, stage atomic.Uint64 // of stateStuck
	dead                 atomic.Uint64 // of statePeerDied: a rank
	groupFailed          atomic.Uint64 // 1 once its communicator has failed too

	// overtaken is set to 1 by a sender that has failed, before it lets a copy run for which this rank's stream is not ready.
	overtaken atomic.Uint64
}

// The states of a rank. From stateFailed on, its streams may have been freed early.
const (
	stateOpen    = iota
	stateLeaving // in good order
	stateFailed
	stateStuck
	statePeerDied
)

// pairCounters is what the owner of a signal page tells one other rank. All but offset and size are numbers of permutes.
type pairCounters struct {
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

func signalPageSize(ranks int) device.Size {
	return device.Size(unsafe.Sizeof(header{}) + uintptr(ranks)*unsafe.Sizeof(pairCounters{}))
}

// viewPage takes over the host mapping at p, even when it fails.
func viewPage(dev device.Sharer, p device.Ptr, ranks int) (*signalPage, error) {
	bytes, err := dev.HostBytes(p, signalPageSize(ranks))
	if err != nil {
		return nil, errors.Join(err, dev.UnmapHost(p))
	}
	pairs := (*pairCounters)(unsafe.Pointer(&bytes[unsafe.Sizeof(header{})]))
	return &signalPage{p, (*header)(unsafe.Pointer(&bytes[0])), unsafe.Slice(pairs, ranks)}, nil
}

func (b *signalPage) reset() {
	*b.header = header{}
	clear(b.pairs)
}

// address returns the device's address of a counter of b's.
func (b *signalPage) address(counter *atomic.Uint64) device.Ptr {
	return b.ptr + device.Ptr(uintptr(unsafe.Pointer(counter))-uintptr(unsafe.Pointer(b.header)))
}

// noRank stands for no rank.
const noRank = -1

// notice is what a rank that has failed tells the machine's others.
type notice struct {
	stuck *StuckError
	dead  int // a rank, or noRank
}

func (h *header) post(n notice) {
	switch {
	case n.dead != noRank:
		h.dead.Store(uint64(n.dead))
		h.state.Store(statePeerDied)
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
	n.dead = noRank
	switch state {
	case statePeerDied:
		n.dead = int(h.dead.Load())
	case stateStuck:
		n.stuck = &StuckError{h.seq.Load(), comm.Pair{From: int(h.from.Load()), To: int(h.to.Load())}, Stage(h.stage.Load())}
	}
	return n, state >= stateFailed
}

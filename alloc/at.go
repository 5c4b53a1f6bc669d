package alloc

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// AllocAt allocates the block that starts at an address, and leaves its contents as they are. It is for the outputs
// of a graph, which each launch writes to the addresses that they had in the capture. Outside a capture,
// a pool that has graphs must be [OpenDuringGraphs]. In a pool that has none, debug mode has poisoned the contents.
//
// The bytes must be free, in a whole segment that the pool has for s, and that holds blocks of that size: small or large.
// In a [NoSplit] pool they must start the segment. If they cannot be had, the error matches [ErrInvalid].
//
// AllocAt waits for the pending frees that are in the way. In a [Lockstep] pool, it then waits for all the others on s too.
func (p *Pool) AllocAt(at device.Ptr, size device.Size, s *Stream) (Block, error) {
	if at == 0 || sizes.Padding(at, sizes.Alignment) != 0 || size <= 0 || size >= sizes.MaxRequest || p.alloc.isHost() {
		return Block{}, p.errNotFreeAt(at, size)
	}
	if s == nil {
		s = p.alloc.defaultStream
	}
	r := request{alloc: p.alloc, pool: p, stream: s, size: size, alignment: sizes.Alignment, at: at}
	return r.run(nil)
}

func (p *Pool) errNotFreeAt(at device.Ptr, size device.Size) error {
	return fmt.Errorf("alloc: %w: pool %q has no free block of %v at %v for this stream", ErrInvalid, p.name, size, at)
}

// serveAt serves a request for an address.
func (r *request) serveAt() error {
	served, err := r.search(r.freeBlockAt)
	if !served && err == nil && r.onlyAwaitsFrees() {
		if err := r.awaitFreesAt(); err != nil {
			return fmt.Errorf("alloc: waiting for the block at %v: %w", r.at, err)
		}
		served, err = r.search(r.freeBlockAt)
	}
	if served || err != nil {
		return err
	}
	return r.pool.errNotFreeAt(r.at, r.size)
}

// awaitFreesAt completes the pending frees that are in the request's way, if a wait can.
func (r *request) awaitFreesAt() error {
	a, h := r.alloc, r.heap
	if r.pool.options.lockstep { // To stop as soon as the bytes are free would let timing decide which other frees complete.
		return h.completeUpTo(context.Background(), fence.AllTickets)
	}
	deviceWaits := 0
	return a.await(context.Background(), func(found *wait.Blockers) {
		finished := a.deviceWaits.Finished()
		a.debug.flush()
		h.reap(wait.Once, fence.AllTickets, found)
		if r.onlyAwaitsFrees() {
			a.awaitTransient(finished, &deviceWaits, found)
		} else {
			*found = wait.Blockers{} // The other pending frees are not worth waiting for.
		}
	})
}

// onlyAwaitsFrees reports whether pending frees are in the request's way, and nothing that would outlast a wait is.
func (r *request) onlyAwaitsFrees() (anyPending bool) {
	r.heap.lock()
	defer r.heap.unlock()
	for b := r.blockAt(r.heap); b != nil && b.Addr() < r.at.Add(r.rounded.Size); b = b.Next() {
		if b.Free() {
			continue
		}
		if isLive(b) || b.Data.uses.LastingHold() != nil {
			return false
		}
		anyPending = true
	}
	return anyPending
}

// freeBlockAt picks the free block that holds all the bytes which the request names.
func (r *request) freeBlockAt(in *heap) fit {
	if b := r.blockAt(in); b != nil && b.Free() && r.at.Add(r.rounded.Size) <= endOf(b) {
		return r.fitOf(in, b)
	}
	return fit{}
}

// blockAt returns the block that holds the request's address, or nil unless its segment could serve the request. The caller holds the heap's lock.
func (r *request) blockAt(in *heap) *block {
	for seg := range in.segments.All() {
		inside := seg.Addr <= r.at && r.at < seg.Addr.Add(seg.Size) && r.rounded.Size <= seg.Size-device.Size(r.at-seg.Addr)
		if !inside || seg.mapping != nil || seg.sizePool != r.rounded.SizePool || seg.blocks.Withheld() || r.pool.options.noSplit && r.at != seg.Addr {
			continue
		}
		for b := range seg.blocks.Blocks() {
			if r.at < endOf(b) {
				return b
			}
		}
	}
	return nil
}

// paddingIn returns how many bytes of a free block come before the request's block.
func (r *request) paddingIn(b *block) device.Size {
	if r.at != 0 {
		return device.Size(r.at - b.Addr())
	}
	return sizes.Padding(b.Addr(), r.alignment)
}

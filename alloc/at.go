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
// of a graph, which each launch writes to the addresses that they had in the capture.
//
// The bytes must be free, in a whole segment that the pool has for s, and that holds blocks of that size: small or large.
// AllocAt waits for the pending frees that are in the way. If the bytes cannot be had, the error matches [ErrInvalid].
func (p *Pool) AllocAt(at device.Ptr, size device.Size, s *Stream) (Block, error) {
	if at == 0 || sizes.Padding(at, sizes.Alignment) != 0 || size == 0 || p.alloc.isHost() {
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
	if served || err != nil {
		return err
	}
	r.alloc.debug.flush()
	waitErr := r.alloc.await(context.Background(), func(found *wait.Blockers) {
		r.heap.reap(wait.Once, fence.AllTickets, found)
		if served, err = r.search(r.freeBlockAt); served || err != nil {
			*found = wait.Blockers{} // The other pending frees are not worth waiting for.
		}
	})
	switch {
	case served || err != nil:
		return err
	case waitErr != nil:
		return fmt.Errorf("alloc: waiting for the block at %v: %w", r.at, waitErr)
	}
	return r.pool.errNotFreeAt(r.at, r.size)
}

// freeBlockAt picks the free block that holds all the bytes which the request names.
func (r *request) freeBlockAt(in *heap) fit {
	for seg := range in.segments.All() {
		inside := seg.Addr <= r.at && r.at < seg.Addr.Add(seg.Size)
		if !inside || seg.mapping != nil || seg.sizePool != r.rounded.SizePool || seg.blocks.Withheld() {
			continue
		}
		for b := range seg.blocks.Blocks() {
			if b.Free() && b.Addr() <= r.at && r.at.Add(r.rounded.Size) <= endOf(b) {
				return r.fitOf(in, b)
			}
		}
	}
	return fit{}
}

// paddingIn returns how many bytes of a free block come before the request's block.
func (r *request) paddingIn(b *block) device.Size {
	if r.at != 0 {
		return device.Size(r.at - b.Addr())
	}
	return sizes.Padding(b.Addr(), r.alignment)
}

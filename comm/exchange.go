package comm

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/device"
)

// scratch is a group's own device memory: a byte for barriers, then room for exchanges.
// It is not the allocator's, so a barrier works while a pool is paused or at its limit.
type scratch struct {
	turn     chan struct{} // Whoever has put a value in it may use the room.
	failures int           // of Comm.release; guarded by turn

	mu     sync.Mutex
	mapped Buffer
}

const (
	barrierRoom = 512 // keeps the room aligned
	scratchSize = device.MiB
)

// get maps the memory on first use.
func (s *scratch) get(dev device.Device) (Buffer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mapped.Size == 0 {
		size := scratchSize.RoundUp(dev.Info().Granularity)
		p, err := dev.Map(size)
		if err != nil {
			return Buffer{}, fmt.Errorf("mapping scratch memory: %w", err)
		}
		s.mapped = Buffer{Ptr: p, Size: size}
	}
	return s.mapped, nil
}

func (s *scratch) release(dev device.Device) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mapped.Size == 0 {
		return nil
	}
	err := dev.Unmap(s.mapped.Ptr)
	if err == nil {
		s.mapped = Buffer{}
	}
	return err
}

// withRoom calls f with the room for exchanges. If f fails, so does the group, whose ranks are out of step.
func (c *Comm) withRoom(ctx context.Context, f func(room Buffer) error) error {
	dev := c.alloc.Device()
	if !dev.Info().HoldsData {
		return fmt.Errorf("%s: exchanging bytes through %v: %w", c.name, dev.Info(), errors.ErrUnsupported)
	}
	select {
	case c.scratch.turn <- struct{}{}:
		defer func() { <-c.scratch.turn }()
	case <-ctx.Done():
		return c.named(context.Cause(ctx))
	}
	if err := cmp.Or(c.Err(), c.named(context.Cause(ctx))); err != nil {
		return err
	}
	scratch, err := c.scratch.get(dev)
	if err != nil {
		return c.named(err)
	}
	err = f(Buffer{Ptr: scratch.Ptr.Add(barrierRoom), Size: scratchSize - barrierRoom})
	c.Fail(err)
	return c.explain(err)
}

// through uploads in to one address, runs ops on the room, and downloads out from another.
func (c *Comm) through(ctx context.Context, in []byte, to device.Ptr, out []byte, from device.Ptr, ops ...checked) error {
	own := c.stream.Raw()
	if err := own.Upload(to, in); err != nil {
		return err
	}
	w, err := c.issue(ctx, ops, position{after: c.stream})
	if err == nil {
		err = w.Wait(ctx)
	}
	if err != nil {
		return err
	}
	return own.Download(ctx, out, from)
}

// Exchange returns every rank's data, in rank order. It is a collective that blocks,
// for the small things that hosts must agree on. The lengths may differ.
// If ctx ends once it has begun, the group fails.
//
// A group's first Exchange or Barrier maps 2 MiB outside the allocator, so both work at its limit and while it is paused.
func (c *Comm) Exchange(ctx context.Context, data []byte) ([][]byte, error) {
	all := make([][]byte, c.size)
	err := c.withRoom(ctx, func(room Buffer) error {
		headers, err := c.gatherBytes(ctx, room, binary.LittleEndian.AppendUint64(nil, exchangeTag<<lengthBits|uint64(len(data))))
		if err != nil {
			return err
		}
		lengths, longest := make([]int, c.size), 0
		for rank, header := range headers {
			n := binary.LittleEndian.Uint64(header)
			if n>>lengthBits != exchangeTag {
				return fmt.Errorf("exchange: rank %d called something else", rank)
			}
			lengths[rank] = int(n & (1<<lengthBits - 1))
			longest = max(longest, lengths[rank])
		}
		for done, most := 0, int(room.Size)/c.size; done < longest; done += most {
			mine := make([]byte, min(most, longest-done))
			copy(mine, data[min(done, len(data)):])
			parts, err := c.gatherBytes(ctx, room, mine)
			if err != nil {
				return err
			}
			for rank, part := range parts {
				all[rank] = append(all[rank], part[:min(len(part), lengths[rank]-len(all[rank]))]...)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}

// An exchange begins with each rank's length, under a tag that another collective's bytes are unlikely to have.
const (
	exchangeTag = 0x5e6a11
	lengthBits  = 40
)

// gatherBytes all-gathers slices of one length.
func (c *Comm) gatherBytes(ctx context.Context, room Buffer, mine []byte) ([][]byte, error) {
	share := device.Size(len(mine))
	op := checked{Op: Op{Kind: AllGather}, send: room.slice(c.rank, share), recv: room.slice(0, share*device.Size(c.size)), share: share}
	if op.recv.Size > room.Size {
		return nil, invalid("%d ranks are too many for an exchange", c.size)
	}
	joined := make([]byte, op.recv.Size)
	if err := c.through(ctx, mine, op.send.Ptr, joined, room.Ptr, op); err != nil {
		return nil, err
	}
	parts := make([][]byte, c.size)
	for rank := range parts {
		parts[rank] = joined[rank*len(mine):][:len(mine)]
	}
	return parts, nil
}

// maxTicket is the longest ticket that an engine may make.
const maxTicket = 256

// sendTicket passes a ticket from the first of some ranks to the others. No other rank takes part.
func (c *Comm) sendTicket(ctx context.Context, ranks []int, ticket []byte) ([]byte, error) {
	message := make([]byte, 2+maxTicket)
	binary.LittleEndian.PutUint16(message, uint16(copy(message[2:], ticket)))
	err := c.withRoom(ctx, func(room Buffer) error {
		b := room.slice(0, device.Size(len(message)))
		ops := []checked{{Op: Op{Kind: Recv, Peer: ranks[0]}, recv: b, share: b.Size}}
		if c.rank == ranks[0] {
			ops = nil
			for _, peer := range ranks[1:] {
				ops = append(ops, checked{Op: Op{Kind: Send, Peer: peer}, send: b, share: b.Size})
			}
		}
		return c.through(ctx, message, b.Ptr, message, b.Ptr, ops...)
	})
	return message[2:][:min(binary.LittleEndian.Uint16(message), maxTicket)], err
}

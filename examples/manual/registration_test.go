package manual_test

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/comm/overlap"
	"github.com/segalloc/segalloc/hooks"
)

// card is a target whose handles are the IDs of the segments.
type card struct{}

func (card) Register(s alloc.Segment) (hooks.Handle, error) { return hooks.Handle(s.ID), nil }
func (card) Deregister(hooks.Handle) error                  { return nil }

func Example_target() {
	mem, stream := open()
	attachment, err := mem.Hooks.Attach("card", card{})
	check(err)
	block := filled(mem, stream, 7)
	startTransfer := func(handle hooks.Handle, block alloc.Block) error {
		fmt.Println(handle, block.Size())
		return nil
	}

	done, err := attachment.Use(ctx, block, stream, func(handle hooks.Handle) error {
		return startTransfer(handle, block) // handle is what Register returned for the block's segment
	})
	check(err)
	check(mem.Free(block))
	done() // Call this once the transfer has ended, from any goroutine.

	check(mem.Close())
	// Output: 1 4 MiB
}

func Example_allReduce() {
	devices, err := segalloc.OpenAll(segalloc.Host, 2)
	check(err)
	ranks, err := local.New(ctx, devices.Hooks())
	check(err)
	check(ranks.Each(ctx, func(ctx context.Context, c *comm.Comm) error {
		mem := devices[c.Rank()]
		stream := mem.DefaultStream()
		block, err := mem.Alloc(1, stream)
		check(err)
		check(stream.Fill(block, byte(1+c.Rank())))

		work, err := c.AllReduce(ctx, block, block, comm.Uint8, comm.Sum, stream)
		check(err)
		check(work.Before(stream)) // The stream waits for the result, and the caller does not.

		sum := make([]byte, 1)
		check(stream.Download(ctx, sum, block))
		fmt.Println(sum[0])
		return mem.Free(block)
	}))
	check(devices.Close())
	// Output:
	// 3
	// 3
}

var _ = func() comm.Ranks {
	lib, err := nccl.Load("") // a path, or else $SEGALLOC_NCCL, or else libnccl.so.2
	check(err)
	devices, err := segalloc.OpenAll(segalloc.CUDA, 0) // 0 opens every GPU
	check(err)
	ranks, err := lib.CreateAll(ctx, devices.Hooks())
	check(err)
	return ranks
}

var _ = func(c *comm.Comm, stream *alloc.Stream, out, in alloc.Block, next, previous int) (*comm.Work, error) {
	work, err := c.Batch(ctx, stream,
		comm.Op{Kind: comm.Send, Send: out, Peer: next},
		comm.Op{Kind: comm.Recv, Recv: in, Peer: previous})
	return work, err
}

func Example_plan() {
	plan, err := overlap.NewPlan(
		overlap.Collective{Groups: []overlap.Group{{0, 1}, {2, 3}}}, // on each row
		overlap.Collective{Groups: []overlap.Group{{0, 2}}},         // on one column
		overlap.Collective{Groups: []overlap.Group{{0, 1, 2, 3}}, After: []int{0}})
	check(err)

	fmt.Println(plan.Steps())
	// Output: [[0 1] [2]]
}

var _ = func(lib *nccl.Library, mem *segalloc.Memory, myComm uintptr, stream *alloc.Stream, block alloc.Block) (*comm.Work, error) {
	c, err := lib.Adopt(ctx, mem.Hooks, nccl.Handle(myComm))
	check(err)
	guard, err := c.Lock(ctx)
	check(err)
	check(guard.Use(stream, block))
	// Call NCCL here, with block.Ptr(), myComm and stream.ID().
	work, err := guard.Unlock()
	return work, err
}

package peer_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/hooks"
)

// Three ranks each pass a byte to the next. The first has no source.
func Example() {
	var devices []*hooks.Hooks
	for i := range 3 {
		mem, err := segalloc.Open(segalloc.Host, i)
		if err != nil {
			log.Print(err)
			return
		}
		defer func() { _ = mem.Close() }()
		devices = append(devices, mem.Hooks)
	}
	ranks, err := local.New(context.Background(), devices)
	if err != nil {
		log.Print(err)
		return
	}
	got := make([]byte, len(ranks))
	err = ranks.Each(context.Background(), func(ctx context.Context, c *comm.Comm) (err error) {
		a, s := c.Allocator(), c.Allocator().DefaultStream()
		send, sendErr := a.Alloc(1, s)
		recv, recvErr := a.Alloc(1, s)
		if err := errors.Join(sendErr, recvErr, s.Fill(send, byte(10+c.Rank()))); err != nil {
			return err
		}
		buffer, err := peer.Map(ctx, c, recv)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, buffer.Close(ctx)) }()

		work, err := buffer.Permute(ctx, send, recv, []comm.Pair{{From: 0, To: 1}, {From: 1, To: 2}}, s)
		if err != nil {
			return err
		}
		if err := work.Wait(ctx); err != nil {
			return err
		}
		return s.Download(ctx, got[c.Rank():][:1], recv)
	})
	fmt.Printf("%d %v\n", got, errors.Join(err, ranks.Close(context.Background())))
	// Output: [0 10 11] <nil>
}

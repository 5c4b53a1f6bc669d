package hooks_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// networkCard stands for anything that wants to know of device memory.
type networkCard struct{ segments []alloc.Segment }

func (c *networkCard) Register(s alloc.Segment) (hooks.Handle, error) {
	fmt.Println("register", s.Size)
	c.segments = append(c.segments, s)
	return hooks.Handle(len(c.segments) - 1), nil
}

func (c *networkCard) Deregister(h hooks.Handle) error {
	fmt.Println("deregister", c.segments[h].Size)
	return nil
}

// send stands for the card's own work, which needs a registration and an offset in it.
func (c *networkCard) send(h hooks.Handle, b alloc.Block) error {
	fmt.Println("send", b.Size(), "from offset", device.Size(b.Ptr()-c.segments[h].Addr))
	return nil
}

func ExampleHooks_Attach() {
	mem, err := segalloc.Open(segalloc.Host, 0)
	if err != nil {
		log.Fatal(err)
	}
	card := &networkCard{}
	attached, err := mem.Hooks.Attach("card", card)
	if err != nil {
		log.Fatal(err)
	}
	block, err := mem.Alloc(64*device.MiB, nil)
	if err != nil {
		log.Fatal(err)
	}
	done, err := attached.Use(context.Background(), block, nil, func(h hooks.Handle) error { return card.send(h, block) })
	if err != nil {
		log.Fatal(err)
	}
	done() // A real card says later that the transfer has ended.
	fmt.Println(errors.Join(mem.Free(block), mem.Close()))
	// Output:
	// register 64 MiB
	// send 64 MiB from offset 0 B
	// deregister 64 MiB
	// <nil>
}

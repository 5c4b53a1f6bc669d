// Target attaches a registration target of its own, and prints the life of one segment.
package main

import (
	"fmt"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/trace"
)

// card stands for anything that must know of device memory, such as NCCL or an RDMA card.
type card struct{}

func (card) Register(s alloc.Segment) (hooks.Handle, error) {
	fmt.Println("register segment", s.ID)
	return hooks.Handle(s.ID), nil
}

func (card) Deregister(h hooks.Handle) error {
	fmt.Println("deregister segment", h)
	return nil
}

func main() {
	mem, err := segalloc.Open(segalloc.Auto, 0) // GPU 0, or host memory if there is none
	check(err)
	mem.Subscribe(func(e trace.Event) { fmt.Println(e.Action, e.Size) }, trace.SegmentAlloc, trace.SegmentFree)
	_, err = mem.Hooks.Attach("card", card{}) // card has Register and Deregister, as NCCL does
	check(err)

	for range 1000 { // The first Alloc maps a segment. The cache serves the others.
		block, err := mem.Alloc(64*device.MiB, nil)
		check(err)
		check(mem.Free(block))
	}
	check(mem.EmptyCache())
	check(mem.Close())
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

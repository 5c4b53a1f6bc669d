package stress_test

import (
	"context"
	"fmt"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
)

// card stands for an RDMA card.
type card map[hooks.Handle]alloc.Segment

func (c card) Register(seg alloc.Segment) (hooks.Handle, error) {
	c[hooks.Handle(seg.ID)] = seg
	return hooks.Handle(seg.ID), nil
}

func (c card) Deregister(h hooks.Handle) error {
	delete(c, h)
	return nil
}

func ExampleRun() {
	dev, err := host.Open(host.Config{}) // or a device of your own
	if err != nil {
		panic(err)
	}
	report, err := stress.Run(context.Background(), stress.Config{
		Devices:    []device.Device{dev},
		Duration:   100 * time.Millisecond,
		Goroutines: 2,
		NewTarget:  func(int) (hooks.Target, error) { return card{}, nil },
	})
	if err != nil {
		panic(err)
	}
	fmt.Println(report.Err(), dev.Close())
	// Output: <nil> <nil>
}

package cudevice_test

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/cu/cudevice"
	"github.com/segalloc/segalloc/device"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func ExampleOpen() {
	dev, err := cudevice.Open(cudevice.Config{})
	check(err)
	a, err := alloc.New(dev)
	check(err)
	block, err := a.Alloc(64*device.MiB, nil)
	fmt.Println(block.Size(), "on", dev.Info(), errors.Join(err, a.Close(), dev.Close()))
	// Output: 64 MiB on cu:0 <nil>
}

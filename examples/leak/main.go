// Leak keeps one block from each step until memory runs out, so that segalloc explain has something to find.
package main

import (
	"log"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

func main() {
	mem, err := segalloc.Open(segalloc.Auto, 0, alloc.WithLimit(device.GiB))
	for err == nil {
		err = step(mem)
	}
	log.Fatal(err)
}

func step(mem *segalloc.Memory) error {
	activations, err := mem.Alloc(256*device.MiB, nil)
	if err != nil {
		return err
	}
	if _, err := mem.Alloc(32*device.MiB, nil); err != nil { // This block is never freed.
		return err
	}
	return mem.Free(activations)
}

// Quickstart copies a few bytes to a block and back.
package main

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/device"
)

func main() {
	mem, err := segalloc.Open(segalloc.Auto, 0) // GPU 0, or host memory without one
	check(err)
	stream, text := mem.DefaultStream(), make([]byte, 5)
	block, err := mem.Alloc(64*device.MiB, stream) // block.Ptr() is the device pointer
	check(err)
	check(stream.Upload(block, []byte("hello")))
	check(stream.Download(context.Background(), text, block))
	check(mem.Free(block)) // back to the cache, without waiting for the device
	fmt.Println(string(text), "from", mem.Device().Info(), "with", mem.Stats().ReservedBytes.All.Current, "cached")
	check(mem.Close())
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

package manual_test

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

func Example_sharing() {
	owner, err := host.Open(host.Config{Shareable: true})
	check(err)
	allocator, err := alloc.New(owner)
	check(err)
	block, err := allocator.Alloc(5, nil)
	check(err)
	check(allocator.DefaultStream().Upload(block, []byte("hello")))
	check(allocator.DefaultStream().Synchronize(ctx))
	dev, err := host.Open(host.Config{})
	check(err)
	use := func(ptr device.Ptr) {
		text := make([]byte, 5)
		check(dev.DefaultStream().Download(ctx, text, ptr))
		fmt.Println(string(text))
	}

	exporter := ipc.NewExporter(allocator) // in the owner
	handle, offset, err := exporter.Export(block)
	check(err)

	mapping, err := ipc.Open(ctx, dev, handle) // in the receiver
	check(err)
	use(mapping.Ptr().Add(offset))
	check(mapping.Close())

	check(errors.Join(dev.Close(), allocator.Free(block), exporter.Close(), allocator.Close(), owner.Close()))
	// Output: hello
}

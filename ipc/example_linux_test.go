package ipc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

// orExit stands for a program's own handling of errors.
func orExit[T any](value T, err error) T {
	exitOn(err)
	return value
}

func exitOn(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// The owner and the receiver are in one process here, but they have only the handle and the offset in common.
func Example() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	// The owner fills a block, waits for that work, and exports the block.
	owner := orExit(host.Open(host.Config{Shareable: true}))
	a := orExit(alloc.New(owner))
	exporter := ipc.NewExporter(a)
	block := orExit(a.Alloc(5, nil))
	exitOn(a.DefaultStream().Upload(block, []byte("hello")))
	exitOn(a.DefaultStream().Synchronize(ctx))
	handle, offset, err := exporter.Export(block)
	exitOn(err)

	// The receiver needs a device, but no allocator.
	receiver := orExit(host.Open(host.Config{}))
	mapping := orExit(ipc.Open(ctx, receiver, handle))
	text := make([]byte, 5)
	exitOn(receiver.DefaultStream().Download(ctx, text, mapping.Ptr().Add(offset)))
	fmt.Println(string(text))
	exitOn(errors.Join(mapping.Close(), receiver.Close()))

	// The owner could have freed the block as soon as the receiver had opened it.
	exitOn(errors.Join(a.Free(block), exporter.Close(), a.Close(), owner.Close()))
	// Output: hello
}

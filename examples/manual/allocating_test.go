package manual_test

import (
	"fmt"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/streamalloc"
)

func Example_open() {
	mem, err := segalloc.Open(segalloc.Auto, 0, alloc.WithLimit(8*device.GiB))
	check(err)
	block, err := mem.Alloc(1000, nil) // nil is the default stream
	check(err)
	check(mem.Free(block))
	check(mem.Close())

	fmt.Println(block.Size())
	// Output: 1000 B
}

func Example_twoStreams() {
	mem, stream := open()
	block := filled(mem, stream, 7)
	launch := func(side *alloc.Stream, _ device.Ptr) { fmt.Println(firstByte(side, block)) }

	side, err := mem.NewStream()
	check(err)
	check(side.Wait(stream))             // Later work on side comes after the work on stream.
	check(mem.RecordStream(block, side)) // The block is not reused while side may use it.
	launch(side, block.Ptr())
	check(mem.Free(block))

	check(mem.Close())
	// Output: 7
}

var _ = func(mem *segalloc.Memory, cudaStream uintptr) *alloc.Stream {
	gpu := mem.Device().(*cuda.Device)
	raw, err := gpu.WrapStream(device.StreamID(cudaStream))
	check(err)
	stream, err := mem.WrapStream(raw)
	check(err)
	return stream
}

func Example_scope() {
	mem, stream := open()

	step := mem.NewScope("step")
	check(step.SetLimit(2 * device.GiB))
	hidden, err := step.Alloc(size, stream)
	check(err)
	loss, err := step.Alloc(4, stream)
	check(err)
	check(step.Keep(loss))
	check(step.Free()) // frees hidden, and not loss

	fmt.Println(mem.Free(hidden) != nil, mem.Free(loss))
	check(mem.Close())
	// Output: true <nil>
}

func Example_managed() {
	mem, stream := open()
	block := filled(mem, stream, 7)

	tensor, err := mem.Manage(block) // freed once no copy of tensor is reachable
	check(err)
	check(mem.Use(stream, func(b []alloc.Block) error { return stream.Fill(b[0], 0) }, tensor))

	fmt.Println(firstByte(stream, block), tensor.Free())
	check(mem.Close())
	// Output: 0 <nil>
}

func Example_pool() {
	mem, stream := open()

	cache, err := mem.NewPool("kv-cache", alloc.PoolLimit(20*device.GiB), alloc.PoolPolicy(alloc.Tight))
	check(err)
	block, err := cache.Alloc(size, stream)
	check(err)

	check(stream.Fill(block, 7))

	check(cache.Pause(ctx, alloc.KeepContents)) // or alloc.DiscardContents
	// Another library or process can have the memory now.
	check(cache.Resume(ctx))

	fmt.Println(firstByte(stream, block))
	check(mem.Close())
	// Output: 7
}

func Example_graph() {
	mem, stream := open()
	input := filled(mem, stream, 7)
	output := filled(mem, stream, 0)

	graph, err := mem.Capture(stream, nil, func(*alloc.Graph) error {
		return stream.Copy(output, input) // or kernels, allocations, frees and collectives
	})
	check(err)
	check(graph.Launch(stream))
	check(graph.Close())

	fmt.Println(firstByte(stream, output))
	check(mem.Close())
	// Output: 7
}

func Example_pinnedMemory() {
	mem, stream := open()
	input := filled(mem, stream, 0)
	batch := []byte{7}

	staging, err := mem.HostPool().Alloc(size, nil)
	check(err)
	bytes, err := mem.Bytes(staging)
	check(err)
	copy(bytes, batch)
	check(stream.Copy(input, staging)) // does not wait
	check(mem.Free(staging))           // reused only after the copy

	fmt.Println(firstByte(stream, input))
	check(mem.Close())
	// Output: 7
}

func Example_byAddress() {
	mem, err := segalloc.Open(segalloc.Sim, 0)
	check(err)
	second, err := mem.Device().NewStream()
	check(err)
	producer := mem.DefaultStream().ID()
	consumer := second.ID()

	byAddress := streamalloc.New(mem.Allocator)
	ptr, err := byAddress.Alloc(size, producer) // producer and consumer are CUstreams
	check(err)
	check(byAddress.FreeOn(ptr, consumer))

	fmt.Println(mem.Stats().AllocatedBytes.All.Current)
	check(mem.Close())
	// Output: 0 B
}

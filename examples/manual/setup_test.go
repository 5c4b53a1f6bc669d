package manual_test

import (
	"context"
	"testing"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const size = 4 * device.MiB

var ctx = context.Background()

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// open returns an allocator in host memory, and a stream other than its default one.
func open() (*segalloc.Memory, *alloc.Stream) {
	mem, err := segalloc.Open(segalloc.Host, 0)
	check(err)
	stream, err := mem.NewStream()
	check(err)
	return mem, stream
}

// filled returns a block whose bytes all have the value.
func filled(mem *segalloc.Memory, stream *alloc.Stream, value byte) alloc.Block {
	block, err := mem.Alloc(size, stream)
	check(err)
	check(stream.Fill(block, value))
	return block
}

// firstByte waits for the stream's work, and returns the first byte of the block.
func firstByte(stream *alloc.Stream, block alloc.Block) byte {
	contents := make([]byte, block.Size())
	check(stream.Download(ctx, contents, block))
	return contents[0]
}

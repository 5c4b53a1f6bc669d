package main

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

// receive is the guide's listing for a block in another process.
func receive(ctx context.Context, dev device.Device, handle ipc.Handle, offset device.Size, use func(device.Ptr)) error {
	mapping, err := ipc.Open(ctx, dev, handle)
	if err != nil {
		return err
	}
	use(mapping.Ptr().Add(offset))
	return mapping.Close() // The receiver's work on the memory must have ended.
}

func TestAReceiverReadsTheOwnersBlock(t *testing.T) {
	ctx := t.Context()
	owner, err := host.Open(host.Config{Shareable: true})
	require.NoError(t, err)
	mem, err := alloc.New(owner)
	require.NoError(t, err)
	block, err := mem.Alloc(5, nil)
	require.NoError(t, err)
	require.NoError(t, mem.DefaultStream().Upload(block, []byte("hello")))
	require.NoError(t, mem.DefaultStream().Synchronize(ctx))

	exporter := ipc.NewExporter(mem) // The owner has one for each allocator.
	handle, offset, err := exporter.Export(block)
	require.NoError(t, err)

	receiver, err := host.Open(host.Config{})
	require.NoError(t, err)
	text := make([]byte, 5)
	require.NoError(t, receive(ctx, receiver, handle, offset, func(p device.Ptr) {
		assert.NoError(t, receiver.DefaultStream().Download(ctx, text, p))
	}))
	assert.Equal(t, "hello", string(text))
	assert.NoError(t, errors.Join(receiver.Close(), mem.Free(block), exporter.Close(), mem.Close(), owner.Close()))
}

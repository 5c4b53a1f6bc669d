package ipc_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/internal/pagetest"
	"github.com/segalloc/segalloc/ipc"
)

// descriptors counts the process's open sockets and files of memory.
func descriptors(t *testing.T) (n int) {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, e := range entries {
		name, _ := os.Readlink("/proc/self/fd/" + e.Name())
		if strings.HasPrefix(name, "socket:") || strings.HasPrefix(name, "/memfd:") {
			n++
		}
	}
	return n
}

// sockets returns the descriptors of the process's open sockets.
func sockets(t *testing.T) (fds []int) {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, e := range entries {
		if name, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(name, "socket:") {
			fd, err := strconv.Atoi(e.Name())
			require.NoError(t, err)
			fds = append(fds, fd)
		}
	}
	return fds
}

// watched is a host device that counts what a receiver holds, and lets a test step in before a driver call.
type watched struct {
	*host.Device
	held   atomic.Int64 // This counts imports and reservations.
	before atomic.Pointer[func(call string) error]
}

func newDevice(t *testing.T, config host.Config) *watched {
	dev, err := host.Open(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, dev.Close()) })
	return &watched{Device: dev}
}

// newReceiver returns a device that must hold nothing at the end of the test.
func newReceiver(t *testing.T) *watched {
	d := newDevice(t, host.Config{})
	t.Cleanup(func() { assert.Zero(t, d.held.Load(), "imports and reservations") })
	return d
}

// at runs f before the nth call of that name from now on. An error of f's fails the call.
func (d *watched) at(name string, n int64, f func() error) {
	var calls atomic.Int64
	d.before.Store(new(func(call string) error {
		if call == name && calls.Add(1) == n {
			return f()
		}
		return nil
	}))
}

func (d *watched) do(call string, change int64, f func() error) error {
	if before := d.before.Load(); before != nil {
		if err := (*before)(call); err != nil {
			return err
		}
	}
	if err := f(); err != nil {
		return err
	}
	d.held.Add(change)
	return nil
}

func (d *watched) Export(p device.Ptr, r device.Route) (h device.Handle, err error) {
	err = d.do("Export", 0, func() error { h, err = d.Device.Export(p, r); return err })
	return h, err
}

func (d *watched) Import(h device.Handle) (p device.Ptr, err error) {
	err = d.do("Import", 1, func() error { p, err = d.Device.Import(h); return err })
	return p, err
}

func (d *watched) Reserve(size device.Size) (p device.Ptr, err error) {
	err = d.do("Reserve", 1, func() error { p, err = d.Device.Reserve(size); return err })
	return p, err
}

func (d *watched) ImportAt(at device.Ptr, h device.Handle) error {
	return d.do("ImportAt", 1, func() error { return d.Device.ImportAt(at, h) })
}

func (d *watched) Unmap(p device.Ptr) error {
	return d.do("Unmap", -1, func() error { return d.Device.Unmap(p) })
}

func (d *watched) Unreserve(p device.Ptr) error {
	return d.do("Unreserve", -1, func() error { return d.Device.Unreserve(p) })
}

// owner is an allocator with an exporter.
type owner struct {
	*alloc.Allocator
	t        *testing.T
	dev      *watched
	exporter *ipc.Exporter
}

// newOwner also checks that the test leaves no descriptor open. The device is small, so that its pages are of 2 MiB.
func newOwner(t *testing.T, options ...alloc.Option) *owner {
	// The collector would close a leaked file, and so hide the leak.
	percent := debug.SetGCPercent(-1)
	before := descriptors(t)
	t.Cleanup(func() {
		assert.Equal(t, before, descriptors(t), "open descriptors")
		debug.SetGCPercent(percent)
	})
	dev := newDevice(t, host.Config{Shareable: true, Capacity: 512 * device.MiB})
	a, err := alloc.New(dev, options...)
	require.NoError(t, err)
	o := &owner{a, t, dev, ipc.NewExporter(a)}
	t.Cleanup(func() {
		assert.NoError(t, o.exporter.Close())
		if err := a.Close(); !errors.Is(err, alloc.ErrLeak) { // Tests need not free their blocks.
			assert.NoError(t, err)
		}
	})
	return o
}

// shared is all that a receiver is told of a block.
type shared struct {
	Handle       ipc.Handle
	Offset, Size device.Size
}

// block returns a block that has been marked.
func (o *owner) block(size device.Size) alloc.Block {
	b, err := o.Alloc(size, nil)
	require.NoError(o.t, err)
	for offset := device.Size(0); offset < size; offset += device.MiB {
		require.NoError(o.t, o.dev.DefaultStream().Upload(b.Ptr().Add(offset), mark(offset, size)))
	}
	require.NoError(o.t, o.DefaultStream().Synchronize(o.t.Context()))
	return b
}

// manyPages is the least that a block from spanning lies in. It makes several batches.
const manyPages = 100

func (o *owner) spanning() alloc.Block {
	pagetest.Fragment(o.t, o.Allocator, o.DefaultPool(), nil)
	b := o.block(manyPages * 2 * device.MiB)
	segments, err := o.SegmentsOf(b)
	require.NoError(o.t, err)
	require.GreaterOrEqual(o.t, len(segments), manyPages)
	return b
}

func (o *owner) share(b alloc.Block) shared {
	h, offset, err := o.exporter.Export(b)
	require.NoError(o.t, err)
	return shared{h, offset, b.Size()}
}

func (o *owner) release(b alloc.Block) error { return errors.Join(o.Free(b), o.EmptyCache()) }

// mark returns the bytes that start each MiB of a block. They differ from place to place, so that pages in the wrong order show.
func mark(offset, size device.Size) []byte {
	data := make([]byte, 16)
	source := rand.New(rand.NewPCG(uint64(offset), uint64(size)))
	for i := range data {
		data[i] = byte(source.Uint32())
	}
	return data
}

// checkMarks may be called from any goroutine.
func (s shared) checkMarks(t *testing.T, dev device.Device, m *ipc.Mapping) {
	assert.LessOrEqual(t, s.Offset+s.Size, m.Size())
	got := make([]byte, 16)
	for offset := device.Size(0); offset < s.Size; offset += device.MiB {
		assert.NoError(t, dev.DefaultStream().Download(t.Context(), got, m.Ptr().Add(s.Offset+offset)))
		assert.True(t, bytes.Equal(mark(offset, s.Size), got), "the mark at %v", offset)
	}
}

// read opens the handle, checks the block and closes the mapping.
func (s shared) read(t *testing.T, dev device.Device) error {
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	if err != nil {
		return err
	}
	s.checkMarks(t, dev, m)
	return m.Close()
}

package ipc_test

import (
	"errors"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

func TestEachBlockHasOneHandleOfItsOwn(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.block(512)
	first, second, other := o.share(b), o.share(o.block(1024)), o.share(o.block(30*device.MiB))
	assert.Equal(t, first, o.share(b))
	assert.NotEqual(t, first.Handle, second.Handle)
	assert.NotEqual(t, first.Offset, second.Offset)
	assert.NotEqual(t, first.Handle, other.Handle)
	for _, s := range []shared{first, second, other, first} {
		assert.NoError(t, s.read(t, dev))
		assert.NoError(t, s.read(t, o.dev), "on the owner's own device")
	}
}

func TestABlockThatSpansPagesIsOneRangeWithAShortHandle(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.spanning()
	whole := o.share(b)
	assert.Less(t, len(whole.Handle), 128)
	assert.NoError(t, whole.read(t, dev))

	part, err := b.Slice(7*device.MiB, 2*device.MiB)
	require.NoError(t, err)
	s := o.share(part)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	assert.Equal(t, 4*device.MiB, m.Size(), "a slice brings only its own pages")
	got := make([]byte, 16)
	assert.NoError(t, dev.DefaultStream().Download(t.Context(), got, m.Ptr().Add(s.Offset)))
	assert.Equal(t, mark(7*device.MiB, b.Size()), got)
	assert.NoError(t, m.Close())
}

func TestHandlesCostOneSocketInAll(t *testing.T) {
	o := newOwner(t)
	b := o.spanning()
	before := descriptors(t)
	assert.NoError(t, ipc.NewExporter(o.Allocator).Close())
	for i := range device.Size(manyPages) {
		part, err := b.Slice(i*device.MiB, device.MiB)
		require.NoError(t, err)
		o.share(part)
	}
	assert.Equal(t, before+1, descriptors(t))
}

func TestBothEndsHaveOnlyABatchOfDescriptorsOpen(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.spanning())
	before := descriptors(t)
	dev.at("ImportAt", manyPages/2, func() error {
		assert.LessOrEqual(t, descriptors(t), before+2*(ipc.BatchSize+1))
		return nil
	})
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	assert.Eventually(t, func() bool { return descriptors(t) == before+2 }, time.Minute, time.Millisecond, "each end keeps only its connection")
	assert.NoError(t, m.Close())
}

func TestAMappingOutlastsItsOwner(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.spanning()
	s := o.share(b)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	require.NoError(t, errors.Join(o.release(b), o.exporter.Close(), o.Close()))
	s.checkMarks(t, dev, m)
	assert.NoError(t, m.Close())
	assert.NoError(t, m.Close(), "a second Close does nothing")
}

func TestAMappedBlockIsNotReusedResizedOrPaused(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.block(512)
	s := o.share(b)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	_, err = o.Resize(b, device.MiB)
	assert.ErrorIs(t, err, alloc.ErrBusy)
	assert.ErrorIs(t, o.DefaultPool().Pause(t.Context(), alloc.KeepContents), alloc.ErrBusy)
	require.NoError(t, o.Free(b))
	next := o.block(256)
	assert.NotEqual(t, b.Ptr(), next.Ptr())
	s.checkMarks(t, dev, m)

	require.NoError(t, errors.Join(m.Close(), o.release(next)))
	assert.Zero(t, o.Stats().ReservedBytes.All.Current)
}

func TestABlockThatIsMappedWhenTheExporterClosesIsNeverReused(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.block(512)
	s := o.share(b)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	require.NoError(t, errors.Join(o.exporter.Close(), o.Free(b)))
	o.block(256)
	s.checkMarks(t, dev, m)
	assert.NoError(t, m.Close())
}

// A child that the owner has forked has a copy of each of its sockets, so to close a socket does not end its connection.
func TestAForkedChildDoesNotKeepAClosedMappingsConnectionOpen(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.block(512))
	older := sockets(t)
	m, err := ipc.Open(t.Context(), dev, s.Handle)
	require.NoError(t, err)
	var copies []int
	for _, fd := range sockets(t) {
		if !slices.Contains(older, fd) {
			copied, err := syscall.Dup(fd)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, syscall.Close(copied)) })
			copies = append(copies, copied)
		}
	}
	require.Len(t, copies, 2, "one socket at each end")
	require.NoError(t, m.Close())
	for _, fd := range copies {
		assert.Eventually(t, func() bool {
			n, err := syscall.Read(fd, make([]byte, 1))
			return n == 0 && err == nil
		}, 10*time.Second, time.Millisecond, "each end sees the other hang up")
	}
}

func TestAMappingCanBeClosedAfterItsDevice(t *testing.T) {
	o := newOwner(t)
	for _, b := range []alloc.Block{o.block(512), o.spanning()} {
		dev := newDevice(t, host.Config{})
		m, err := ipc.Open(t.Context(), dev, o.share(b).Handle)
		require.NoError(t, err)
		require.NoError(t, errors.Join(dev.Close(), m.Close(), o.Free(b)))
	}
	assert.Eventually(t, func() bool { return o.EmptyCache() == nil && o.Stats().ReservedBytes.All.Current == 0 }, time.Minute, time.Millisecond)
}

func TestAHandleOutlastsAPause(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.block(512))
	require.NoError(t, o.DefaultPool().Pause(t.Context(), alloc.KeepContents))
	assert.ErrorIs(t, s.read(t, dev), alloc.ErrPaused)
	require.NoError(t, o.DefaultPool().Resume(t.Context()))
	assert.NoError(t, s.read(t, dev))
}

func TestTheExporterForgetsOnlyFreedBlocks(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	kept := o.share(o.block(512))
	for range 1000 {
		b := o.block(512)
		o.share(b)
		require.NoError(t, o.Free(b))
	}
	assert.Less(t, o.exporter.Remembered(), 100)
	assert.NoError(t, kept.read(t, dev))
}

func TestManyExportAndOpenAtOnce(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	large := o.spanning()
	var wg sync.WaitGroup
	for range 48 { // That is more than the exporter serves at once.
		small := o.block(4096)
		wg.Go(func() {
			h, offset, err := o.exporter.Export(small)
			assert.NoError(t, err)
			assert.NoError(t, shared{h, offset, small.Size()}.read(t, dev))
			assert.NoError(t, o.Free(small))

			h, offset, err = o.exporter.Export(large)
			assert.NoError(t, err)
			assert.NoError(t, shared{h, offset, large.Size()}.read(t, dev))
		})
	}
	wg.Wait()
}

func TestOpenMayRaceWithReleaseAndClose(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	var wg sync.WaitGroup
	for i := range device.Size(30) {
		b := o.block(12*device.MiB + i*512) // The marks depend on the size, so another block's memory shows.
		s := o.share(b)
		wg.Go(func() {
			if err := s.read(t, dev); err != nil && !errors.Is(err, ipc.ErrStale) {
				assert.ErrorIs(t, err, ipc.ErrNoExporter)
			}
		})
		require.NoError(t, o.release(b))
	}
	assert.NoError(t, o.exporter.Close())
	wg.Wait()
}

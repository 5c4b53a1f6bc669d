package ipc_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/ipc"
)

func TestExportRefusesWhatCannotBeShared(t *testing.T) {
	o := newOwner(t)
	pinned, err := o.HostPool().Alloc(512, nil)
	require.NoError(t, err)
	live, freed := o.block(512), o.block(512)
	require.NoError(t, o.Free(freed))
	for b, want := range map[alloc.Block]error{{}: alloc.ErrInvalid, pinned: alloc.ErrInvalid, freed: alloc.ErrFreed} {
		_, _, err := o.exporter.Export(b)
		assert.ErrorIs(t, err, want)
	}
	require.NoError(t, o.exporter.Close())
	_, _, err = o.exporter.Export(live)
	assert.ErrorIs(t, err, alloc.ErrClosed)
}

func TestADeviceThatCannotShareIsUnsupportedAtExport(t *testing.T) {
	private := newDevice(t, host.Config{})
	for _, dev := range []device.Device{private, struct{ device.Device }{private}} {
		a, err := alloc.New(dev)
		require.NoError(t, err)
		b, err := a.Alloc(512, nil)
		require.NoError(t, err)
		_, _, err = ipc.NewExporter(a).Export(b)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.NoError(t, errors.Join(a.Free(b), a.Close()))
	}
}

type otherBackend struct{ *watched }

func (otherBackend) Info() device.Info { return device.Info{Backend: "other"} }

func TestOpenRefusesADeviceThatCannotMapTheMemory(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.spanning())
	assert.ErrorIs(t, s.read(t, nil), alloc.ErrInvalid)
	assert.ErrorIs(t, s.read(t, struct{ device.Device }{dev}), errors.ErrUnsupported)
	assert.ErrorContains(t, s.read(t, otherBackend{dev}), "the memory is a host device's")
}

func TestGarbageIsNoHandle(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	good := o.share(o.block(512)).Handle
	garbage := []ipc.Handle{"\x00\xff", good + "A", good + "AAAA", good + "\n", " " + good, ipc.Handle(strings.Repeat("x", 1<<20))}
	for n := range len(good) {
		garbage = append(garbage, good[:n])
	}
	for _, h := range garbage {
		_, err := ipc.Open(t.Context(), dev, h)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
	}
	_, err := ipc.Open(t.Context(), dev, ipc.WithWrongPassword(good))
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	assert.ErrorContains(t, err, "wrong password")
}

// replace releases a block that spans pages, and returns one of new pages at the same address.
// The neighbour keeps the range of addresses reserved meanwhile.
func (o *owner) replace(b alloc.Block) alloc.Block {
	o.block(8 * device.MiB)
	require.NoError(o.t, o.release(b))
	again := o.block(b.Size())
	require.Equal(o.t, b.Ptr(), again.Ptr())
	return again
}

func TestAHandleIsStaleOnceItsBlockIsFreed(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.block(512)
	s := o.share(b)
	require.NoError(t, o.Free(b))
	require.Equal(t, b.Ptr(), o.block(512).Ptr())
	assert.ErrorIs(t, s.read(t, dev), ipc.ErrStale)

	b = o.spanning()
	s = o.share(b)
	again := o.share(o.replace(b))
	assert.NotEqual(t, s.Handle, again.Handle)
	assert.ErrorIs(t, s.read(t, dev), ipc.ErrStale)
	assert.NoError(t, again.read(t, dev))

	_ = o.Close() // It reports the live blocks.
	assert.ErrorIs(t, again.read(t, dev), ipc.ErrStale)
}

func TestABlockThatIsFreedDuringOpenIsStillSent(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	b := o.spanning()
	s := o.share(b)
	o.dev.at("Export", ipc.BatchSize+1, func() error { return o.release(b) })
	assert.NoError(t, s.read(t, dev))
}

func TestAFailedDriverCallLeaksNothing(t *testing.T) {
	for _, c := range []struct {
		call string
		n    int64
	}{
		{"Export", 1}, {"Export", ipc.BatchSize + 2}, {"Reserve", 1}, {"ImportAt", 1}, {"ImportAt", ipc.BatchSize + 2}, {"Import", 1},
	} {
		t.Run(fmt.Sprint(c.call, c.n), func(t *testing.T) {
			o, dev := newOwner(t), newReceiver(t)
			small, large := o.share(o.block(512)), o.share(o.spanning())
			// JSON takes six bytes for each of these, and the text must still fit in a message.
			fail := func() error { return fmt.Errorf("planted %w %s", device.ErrFault, strings.Repeat("<", 5000)) }
			o.dev.at(c.call, c.n, fail)
			dev.at(c.call, c.n, fail)
			err := errors.Join(large.read(t, dev), small.read(t, dev))
			assert.ErrorIs(t, err, device.ErrFault)
			assert.ErrorContains(t, err, "planted")
			assert.NoError(t, large.read(t, dev))
		})
	}
}

func TestAFailedCloseCanBeRepeated(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.spanning())
	for _, call := range []string{"Unmap", "Unreserve"} {
		m, err := ipc.Open(t.Context(), dev, s.Handle)
		require.NoError(t, err)
		dev.at(call, 1, func() error { return device.ErrFault })
		assert.ErrorIs(t, m.Close(), device.ErrFault)
		assert.NoError(t, m.Close())
	}
}

func TestOpenEndsWithItsContext(t *testing.T) {
	o, dev := newOwner(t), newReceiver(t)
	s := o.share(o.spanning())
	ctx, cancel := context.WithCancel(t.Context())
	o.dev.at("Export", ipc.BatchSize+1, func() error {
		cancel()
		<-t.Context().Done()
		return nil
	})
	for range 2 { // The second call starts with a context that has ended.
		_, err := ipc.Open(ctx, dev, s.Handle)
		assert.ErrorIs(t, err, context.Canceled)
	}
}

func TestAStalledReceiverIsDroppedAfterTheTimeout(t *testing.T) {
	o, dev := newOwner(t, alloc.WithTimeout(300*time.Millisecond)), newReceiver(t)
	s := o.share(o.spanning())
	receiverAlone := descriptors(t) + 1 + ipc.BatchSize
	dev.at("Reserve", 1, func() error {
		assert.Eventually(t, func() bool { return descriptors(t) == receiverAlone }, time.Minute, 10*time.Millisecond)
		return nil
	})
	assert.ErrorIs(t, s.read(t, dev), ipc.ErrNoExporter)
}

func TestCloseDoesNotWaitForAReceiver(t *testing.T) {
	o, dev := newOwner(t, alloc.WithTimeout(time.Hour)), newReceiver(t)
	s := o.share(o.spanning())
	dev.at("ImportAt", 1, o.exporter.Close)
	assert.ErrorIs(t, s.read(t, dev), ipc.ErrNoExporter)
	assert.ErrorContains(t, s.read(t, dev), "it is closed")
}

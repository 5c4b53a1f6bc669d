package cuda

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

const unit = 2 * device.MiB

var (
	_ device.Pager    = (*Device)(nil)
	_ device.Pinner   = (*Device)(nil)
	_ device.Capturer = (*stream)(nil)
)

// openFake returns a device and a stream of it. Closing the device must leave nothing held.
func openFake(t *testing.T) (*fakeDriver, *Device, *stream) {
	f := newFake(t)
	d, err := f.open(Config{Ordinal: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		f.failAt = 0
		assert.NoError(t, d.Close())
		assert.Empty(t, f.held)
		assert.Zero(t, f.mode, "the thread's capture mode is restored")
	})
	return f, d, &stream{dev: d, id: 5}
}

// failing returns the error of do, with the nth driver call from now failed.
func (f *fakeDriver) failing(n int, do func() error) error {
	f.failAt = len(f.calls) + n
	defer func() { f.failAt = 0 }()
	return do()
}

// callsOf returns the driver calls that do makes, the context's aside.
func (f *fakeDriver) callsOf(t *testing.T, do func() error) []string {
	before := len(f.calls)
	require.NoError(t, do())
	return slices.DeleteFunc(slices.Clone(f.calls[before:]), func(call string) bool { return call == "push" })
}

func TestInfo(t *testing.T) {
	f, d, _ := openFake(t)
	assert.True(t, d.Info().Multicast)
	assert.Equal(t, [16]byte{15: 1}, d.Info().UUID)

	f.instantiate = nil
	f.attribute = func(v *int32, a attribute, _ gpu) result {
		if a > attrRDMA {
			return errInvalid
		}
		*v = 1
		return success
	}
	old, err := f.open(Config{})
	require.NoError(t, err, "an old driver opens")
	assert.False(t, old.Info().Multicast)
	assert.ErrorIs(t, (&stream{dev: old, id: 5}).BeginCapture(), errors.ErrUnsupported)
	assert.NoError(t, old.Close())
}

func TestEvictAndRestoreGoOnAfterAFault(t *testing.T) {
	evicted := map[string]int{"context": 1, "addresses": 1}
	restored := map[string]int{"context": 1, "addresses": 1, "physical": 1, "mapping": 1}
	f, d, _ := openFake(t)
	p, err := d.Map(unit)
	require.NoError(t, err)
	evict, restore := func() error { return d.Evict(p) }, func() error { return d.Restore(p) }
	assert.Empty(t, f.callsOf(t, restore))
	assert.Equal(t, []string{"unmap", "release"}, f.callsOf(t, evict))
	assert.Empty(t, f.callsOf(t, evict))

	for n := 1; n <= 4; n++ {
		assert.ErrorIs(t, f.failing(n, restore), device.ErrOutOfMemory)
		assert.Equal(t, evicted, f.held, "fault at %d", n)
	}
	assert.Equal(t, []string{"create", "map", "access"}, f.callsOf(t, restore))

	for n := 1; n <= 3; n++ {
		assert.Error(t, f.failing(n, evict))
		require.NoError(t, restore())
		assert.Equal(t, restored, f.held, "fault at %d", n)
		assert.Error(t, f.failing(n, evict))
		require.NoError(t, evict())
		assert.Equal(t, evicted, f.held, "fault at %d", n)
		require.NoError(t, restore())
	}
	assert.Error(t, f.failing(3, evict))
	assert.Equal(t, []string{"release", "unreserve"}, f.callsOf(t, func() error { return d.Unmap(p) }))
}

func TestEvictedAndHostMemoryLeaveRoomOnTheDevice(t *testing.T) {
	_, d, _ := openFake(t)
	all := d.Info().Capacity
	p, err := d.Map(all)
	require.NoError(t, err)
	require.NoError(t, d.Evict(p))
	_, err = d.MapHost(all)
	require.NoError(t, err)
	_, err = d.Map(all)
	assert.NoError(t, err)
}

func TestHostMemoryComesFromTheBestSource(t *testing.T) {
	f, d, _ := openFake(t)
	var p device.Ptr
	pin := func() (err error) { p, err = d.MapHost(unit); return err }
	for _, at := range []location{{kind: locationHostNode, id: 1}, {kind: locationHost}} {
		require.NoError(t, pin())
		assert.Equal(t, properties{kind: allocationPinned, location: at}, f.lastProps)
		assert.Equal(t, []access{d.form.access[0], {location: at, flags: accessReadWrite}}, f.lastAccess)
		f.refused = append(f.refused, at.kind)
	}
	assert.Equal(t, []string{"host alloc"}, f.callsOf(t, pin))
	b, err := d.HostBytes(p+1, 2)
	require.NoError(t, err)
	copy(b, "hi")
	assert.Equal(t, "\x00hi\x00", string(f.hostMemory[:4]))
	assert.Error(t, f.failing(2, func() error { return d.UnmapHost(p) }), "and Close goes on")
}

func TestHostMemoryAfterAFault(t *testing.T) {
	f, d, _ := openFake(t)
	f.refused = []int32{locationHost}
	for n := 1; n <= 5; n++ {
		assert.ErrorIs(t, f.failing(n, func() error { _, err := d.MapHost(unit); return err }), device.ErrOutOfMemory)
		assert.Equal(t, map[string]int{"context": 1}, f.held, "fault at %d", n)
	}
	p, err := d.MapHost(unit)
	require.NoError(t, err)
	assert.Error(t, f.failing(3, func() error { return d.UnmapHost(p) }))
	_, err = d.HostBytes(p, 1)
	assert.ErrorContains(t, err, "partly unmapped")
	assert.NoError(t, d.UnmapHost(p))
}

func TestOnlyACopyWithinHostMemoryIsAHostFunction(t *testing.T) {
	f, d, s := openFake(t)
	d.hostForms = nil // so that the fake's memory is real
	pinned, err := d.MapHost(unit)
	require.NoError(t, err)
	p, err := d.Map(unit)
	require.NoError(t, err)
	assert.Equal(t, []string{"copy", "copy"}, f.callsOf(t, func() error { return errors.Join(s.Copy(p, pinned, 8), s.Copy(pinned, p, 8)) }))

	within := func() error { return s.Copy(pinned+8, pinned, 8) }
	b, err := d.HostBytes(pinned, 16)
	require.NoError(t, err)
	copy(b, "12345678........")
	assert.Error(t, f.failing(3, within))
	f.hostWork()
	assert.Equal(t, []string{"host function"}, f.callsOf(t, within))
	assert.Equal(t, "12345678........", string(b))
	f.hostWork()
	assert.Equal(t, "1234567812345678", string(b))

	f.status = 1
	assert.Equal(t, []string{"copy"}, f.callsOf(t, within), "inside a capture")
	assert.ErrorContains(t, s.Upload(p, []byte{1}), "an upload cannot be captured")
}

func TestAFaultAtEachGraphCallLeaksNothing(t *testing.T) {
	f, d, s := openFake(t)
	for n := 1; ; n++ {
		var g device.Graph
		err := f.failing(n, func() (err error) {
			if err := s.BeginCapture(); err != nil {
				return err
			}
			if g, err = s.EndCapture(); err != nil {
				return err
			}
			return errors.Join(g.Launch(d.DefaultStream()), g.Close())
		})
		if g != nil {
			require.NoError(t, g.Close(), "it goes on where it failed")
			assert.ErrorIs(t, g.Launch(s), device.ErrClosed)
		}
		assert.Equal(t, map[string]int{"context": 1}, f.held, "fault at %d", n)
		if err == nil {
			assert.Greater(t, n, 12)
			return
		}
	}
}

func TestNestedCallsRestoreTheCaptureMode(t *testing.T) {
	f, d, _ := openFake(t)
	const threadLocal captureMode = 1
	f.mode = threadLocal
	require.NoError(t, d.Do(func() error {
		_, err := d.Map(unit)
		assert.Equal(t, captureRelaxed, f.mode)
		return err
	}))
	assert.Equal(t, threadLocal, f.mode)
	f.mode = 0
}

func TestADriverThatCannotTellStreamsApartRefusesToInspectThem(t *testing.T) {
	f := newFake(t)
	d, err := f.open(Config{})
	require.NoError(t, err)
	d.api.streamInfo = nil
	_, err = d.Inspect(0x1000)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NoError(t, d.Close())
}

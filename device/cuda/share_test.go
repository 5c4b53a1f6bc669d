package cuda

import (
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/mappings"
)

var (
	_ device.Sharer   = (*Device)(nil)
	_ device.Signaler = (*stream)(nil)
)

// sharingFake adds the calls that export, import and count. They return answer.
type sharingFake struct {
	*fakeDriver
	owner, importer *Device
	answer          result
	kinds           []handleTypes
	counted         [][2]uint64
}

func openSharingFake(t *testing.T, fabric bool) *sharingFake {
	f := &sharingFake{fakeDriver: newFake(t)}
	f.fabric = fabric
	obtain := func(h *physicalID, kind handleTypes) result {
		if f.kinds = append(f.kinds, kind); f.answer != success {
			return f.answer
		}
		return f.create(h, 0, &properties{}, 0)
	}
	f.exportFile = func(fd *int32, _ physicalID, kind handleTypes, _ uint64) result {
		if f.kinds = append(f.kinds, kind); f.answer == success {
			opened, err := unix.Open(os.DevNull, unix.O_RDONLY, 0)
			require.NoError(t, err)
			*fd = int32(opened)
		}
		return f.answer
	}
	f.exportFabric = func(handle *[64]byte, _ physicalID, kind handleTypes, _ uint64) result {
		f.kinds, handle[63] = append(f.kinds, kind), 7
		return f.answer
	}
	f.importFile = func(h *physicalID, _ uintptr, kind handleTypes) result { return obtain(h, kind) }
	f.importFabric = func(h *physicalID, handle *[64]byte, kind handleTypes) result {
		assert.EqualValues(t, 7, handle[63])
		return obtain(h, kind)
	}
	f.writeValue = func(_ device.StreamID, p device.Ptr, value uint64, _ uint32) result {
		f.counted = append(f.counted, [2]uint64{uint64(p), value})
		return success
	}
	f.waitValue = f.writeValue

	var err error
	f.owner, err = f.open(Config{Peers: []int{1}})
	require.NoError(t, err)
	f.importer, err = f.open(Config{Ordinal: 1, Peers: []int{0}})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, errors.Join(f.owner.Close(), f.importer.Close()))
		assert.Empty(t, f.held)
	})
	return f
}

func (f *sharingFake) handle(t *testing.T, r device.Route) device.Handle {
	p, err := f.owner.Map(unit)
	require.NoError(t, err)
	h, err := f.owner.Export(p, r)
	require.NoError(t, err)
	if h.File != nil {
		t.Cleanup(func() { assert.NoError(t, h.File.Close()) })
	}
	return h
}

func TestAnImportGivesAccessToItsOwnGPUAndAFaultLeaksNothing(t *testing.T) {
	for route, kinds := range map[device.Route][]handleTypes{
		device.Direct: nil, device.ByDescriptor: {handlePosix}, device.ByFabric: {handleFabric},
	} {
		f := openSharingFake(t, true)
		h := f.handle(t, route)
		assert.Equal(t, kinds, f.kinds)
		var p device.Ptr
		faults := 0
		for ; ; faults++ {
			f.kinds = nil
			if f.failing(faults+1, func() (err error) { p, err = f.importer.Import(h); return err }) == nil {
				break
			}
			assert.Equal(t, map[string]int{"context": 2, "physical": 1, "addresses": 1, "mapping": 1}, f.held, "%v, fault %d", route, faults)
		}
		assert.Equal(t, 4+len(kinds), faults)
		assert.Equal(t, kinds, f.kinds)
		assert.Equal(t, []access{{location: location{kind: locationDevice, id: 1}, flags: accessReadWrite}}, f.lastAccess)
		require.NoError(t, f.importer.Unmap(p))
		assert.Equal(t, 1, f.held["physical"])
	}
}

func TestAChildProcessInheritsNoExport(t *testing.T) {
	h := openSharingFake(t, false).handle(t, device.ByDescriptor)
	flags, err := unix.FcntlInt(h.File.Fd(), unix.F_GETFD, 0)
	require.NoError(t, err)
	assert.Equal(t, unix.FD_CLOEXEC, flags)
}

func TestARouteThatIsNotPermittedIsUnsupported(t *testing.T) {
	f := openSharingFake(t, false)
	h := f.handle(t, device.Direct)
	_, err := f.owner.Export(h.Ptr, device.ByFabric)
	assert.ErrorIs(t, err, errors.ErrUnsupported)

	f = openSharingFake(t, true)
	h = f.handle(t, device.ByFabric)
	for answer, refused := range map[result]bool{errNotPermitted: true, errNotSupported: true, errInvalidDevice: true, errOutOfMemory: false} {
		f.answer = answer
		_, err := f.importer.Import(h)
		require.Error(t, err)
		assert.Equal(t, refused, errors.Is(err, errors.ErrUnsupported), "%v", err)
	}
}

func TestSharedHostMemoryHoldsCounters(t *testing.T) {
	f := openSharingFake(t, true)
	p, err := f.owner.MapShared(unit)
	require.NoError(t, err)
	node := location{kind: locationHostNode, id: 1}
	assert.Equal(t, properties{kind: allocationPinned, handleTypes: handlePosix, location: node}, f.lastProps)
	h, err := f.owner.Export(p, device.Direct)
	require.NoError(t, err)
	q, err := f.importer.Import(h)
	require.NoError(t, err)
	assert.Contains(t, f.lastAccess, access{location: node, flags: accessReadWrite})

	s := &stream{dev: f.importer, id: 5}
	require.NoError(t, errors.Join(s.Signal(q+8, 3), s.Await(q, 4)))
	assert.ErrorIs(t, s.Await(p, 4), device.ErrInvalid)
	assert.Equal(t, [][2]uint64{{uint64(q + 8), 3}, {uint64(q), 4}}, f.counted)

	f.refused = []int32{locationHostNode}
	_, err = f.owner.MapShared(unit)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestADriverWithoutCountersSharesNoHostMemory(t *testing.T) {
	_, d, s := openFake(t)
	_, err := d.MapShared(unit)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorIs(t, s.Signal(8, 1), errors.ErrUnsupported)
}

func TestTheLastMappingOfSharedMemoryReleasesIt(t *testing.T) {
	for _, order := range [][3]int{{0, 1, 2}, {1, 0, 2}, {1, 2, 0}} {
		f := openSharingFake(t, false)
		h := f.handle(t, device.Direct)
		devices, at := []*Device{f.owner, f.importer, f.importer}, []device.Ptr{h.Ptr}
		for range 2 {
			p, err := f.importer.Import(h)
			require.NoError(t, err)
			at = append(at, p)
		}
		e, err := f.owner.at(h.Ptr, mappings.OnDevice)
		require.NoError(t, err)
		shared, unmap := e.Value.aliases, f.unmapMemory
		f.unmapMemory = func(p device.Ptr, size device.Size) result {
			assert.False(t, shared.mu.TryLock(), "they are unmapped one at a time")
			return unmap(p, size)
		}
		for _, i := range order {
			assert.Equal(t, 1, f.held["physical"], "%v", order)
			for fault := 1; f.failing(fault, func() error { return devices[i].Unmap(at[i]) }) != nil; fault++ {
				require.Less(t, fault, 10)
			}
		}
		assert.Zero(t, f.held["physical"], "%v", order)
	}
}

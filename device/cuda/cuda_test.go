package cuda

import (
	"errors"
	"slices"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/segalloc/segalloc/device"
)

// fakeDriver has two GPUs, and counts what is held. It is for one goroutine.
type fakeDriver struct {
	*api
	held       map[string]int
	calls      []string
	failAt     int // the call to fail, counted from 1
	fabric     bool
	noPeers    bool
	mode       captureMode // of the one thread
	status     captureStatus
	refused    []int32 // kinds of location that cuMemCreate does not support
	hostMemory []byte  // what cuMemHostAlloc returns
	hostWork   func()  // the last host function enqueued
	lastProps  properties
	lastAccess []access
}

func newFake(t *testing.T) *fakeDriver {
	f := &fakeDriver{held: map[string]int{}}
	// call fails if it is its turn, and otherwise changes what is held.
	call := func(name, resource string, change int) result {
		if f.calls = append(f.calls, name); len(f.calls) == f.failAt {
			return errOutOfMemory
		}
		if resource != "context" && resource != "current" && resource != "" {
			assert.Positive(t, f.held["current"], "%s without a context", name)
			assert.Equal(t, captureRelaxed, f.mode, "%s could break a capture", name)
		}
		if f.held[resource] += change; f.held[resource] == 0 {
			delete(f.held, resource)
		}
		return success
	}
	f.api = &api{
		init:         func(uint32) result { return call("init", "", 0) },
		version:      func(v *int32) result { *v = 12040; return call("version", "", 0) },
		errorName:    func(_ result, name **byte) result { *name = &[]byte("CUDA_ERROR_OUT_OF_MEMORY\x00")[0]; return success },
		deviceCount:  func(n *int32) result { *n = 2; return call("count", "", 0) },
		deviceGet:    func(g *gpu, i int32) result { *g = gpu(i); return call("get", "", 0) },
		deviceName:   func(name *byte, _ int32, _ gpu) result { *name = 'G'; return call("name", "", 0) },
		deviceMemory: func(n *device.Size, _ gpu) result { *n = device.GiB; return call("memory", "", 0) },
		attribute:    func(v *int32, _ attribute, _ gpu) result { *v = 1; return call("attribute", "", 0) },
		deviceUUID:   func(uuid *[16]byte, g gpu) result { uuid[15] = byte(g); return call("uuid", "", 0) },
		canAccessPeer: func(can *int32, _, _ gpu) result {
			if !f.noPeers {
				*can = 1
			}
			return call("peer", "", 0)
		},
		retainContext:  func(c *contextID, _ gpu) result { *c = 5; return call("retain", "context", 1) },
		releaseContext: func(gpu) result { return call("release context", "context", -1) },
		pushContext:    func(contextID) result { return call("push", "current", 1) },
		popContext: func(*contextID) result {
			if f.held["current"]--; f.held["current"] == 0 {
				delete(f.held, "current")
			}
			return success
		},
		granularity: func(n *device.Size, _ *properties, _ uint32) result {
			*n = 2 * device.MiB
			return call("granularity", "", 0)
		},
		create: func(_ *physicalID, _ device.Size, p *properties, _ uint64) result {
			if p.handleTypes&handleFabric != 0 && !f.fabric {
				return 800 // not permitted
			}
			if slices.Contains(f.refused, p.location.kind) {
				return 801 // not supported
			}
			f.lastProps = *p
			return call("create", "physical", 1)
		},
		release: func(physicalID) result { return call("release", "physical", -1) },
		reserve: func(p *device.Ptr, _, _ device.Size, _ device.Ptr, _ uint64) result {
			*p = device.Ptr(len(f.calls)) << 30
			return call("reserve", "addresses", 1)
		},
		unreserve: func(device.Ptr, device.Size) result { return call("unreserve", "addresses", -1) },
		mapMemory: func(device.Ptr, device.Size, device.Size, physicalID, uint64) result {
			return call("map", "mapping", 1)
		},
		unmapMemory: func(device.Ptr, device.Size) result { return call("unmap", "mapping", -1) },
		setAccess: func(_ device.Ptr, _ device.Size, list *access, n uintptr) result {
			f.lastAccess = slices.Clone(unsafe.Slice(list, n))
			return call("access", "mapping", 0)
		},
		streamContext: func(s device.StreamID, c *contextID) result { *c = contextID(s); return success },
		upload:        func(device.Ptr, *byte, device.Size, device.StreamID) result { return call("upload", "copy", 0) },
		streamSync:    func(device.StreamID) result { return call("synchronize", "copy", 0) },
		copyOnDevice:  func(_, _ device.Ptr, _ device.Size, _ device.StreamID) result { return call("copy", "copy", 0) },
		hostAlloc: func(p *device.Ptr, size device.Size, _ uint32) result {
			var err error
			f.hostMemory, err = unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
			require.NoError(t, err)
			*p = device.Ptr(unsafe.Pointer(&f.hostMemory[0]))
			return call("host alloc", "host", 1)
		},
		launchHost: func(_ device.StreamID, callback, argument uintptr) result {
			f.hostWork = func() { purego.SyscallN(callback, argument) }
			return call("host function", "copy", 0)
		},
		hostFree: func(device.Ptr) result { return call("host free", "host", -1) },

		exchangeMode: func(mode *captureMode) result { f.mode, *mode = *mode, f.mode; return success },
		isCapturing:  func(_ device.StreamID, status *captureStatus) result { *status = f.status; return success },
		beginCapture: func(_ device.StreamID, mode captureMode) result {
			assert.Equal(t, captureRelaxed, mode)
			return call("begin", "graph", 0)
		},
		endCapture:   func(_ device.StreamID, g *graphID) result { *g = 1; return call("end", "graph", 1) },
		instantiate:  func(e *execID, _ graphID, _ uint64) result { *e = 1; return call("instantiate", "exec", 1) },
		graphLaunch:  func(execID, device.StreamID) result { return call("launch", "exec", 0) },
		graphDestroy: func(graphID) result { return call("destroy graph", "graph", -1) },
		execDestroy:  func(execID) result { return call("destroy exec", "exec", -1) },
	}
	return f
}

func (f *fakeDriver) open(c Config) (*Device, error) {
	driver, err := start(f.api)
	if err != nil {
		return nil, err
	}
	return driver.Open(c)
}

func TestSegmentsHaveTheFormNCCLWants(t *testing.T) {
	for fabric, want := range map[bool]handleTypes{false: handlePosix, true: handlePosix | handleFabric} {
		f := newFake(t)
		f.fabric = fabric
		d, err := f.open(Config{Ordinal: 1, Peers: []int{0, 1, 0}})
		require.NoError(t, err)
		f.calls = nil
		_, err = d.Map(64 * device.MiB)
		require.NoError(t, err)
		assert.Equal(t, []string{"push", "create", "reserve", "map", "access"}, f.calls)
		at := func(id int32) location { return location{kind: locationDevice, id: id} }
		assert.Equal(t, properties{kind: allocationPinned, handleTypes: want, location: at(1), rdma: 1}, f.lastProps)
		assert.Equal(t, []access{{location: at(0), flags: accessReadWrite}, {location: at(1), flags: accessReadWrite}}, f.lastAccess)
		require.NoError(t, d.Close())
		assert.Empty(t, f.held)
	}
}

func TestAPeerGetsOldAndNewMappings(t *testing.T) {
	f := newFake(t)
	d, err := f.open(Config{})
	require.NoError(t, err)
	var mapped [3]device.Ptr
	for i := range mapped {
		mapped[i], err = d.Map(2 * device.MiB)
		require.NoError(t, err)
	}
	require.NoError(t, d.Evict(mapped[0]))
	_, err = d.MapHost(2 * device.MiB)
	require.NoError(t, err)
	assert.ErrorIs(t, d.AllowPeer(2), device.ErrInvalid)

	f.calls, f.failAt = nil, 5
	assert.Error(t, d.AllowPeer(1))
	f.calls, f.failAt = nil, 0
	require.NoError(t, d.AllowPeer(1))
	assert.Equal(t, []string{"push", "get", "peer", "access", "access"}, f.calls)
	assert.Len(t, f.lastAccess, 2)

	f.lastAccess = nil
	require.NoError(t, d.AllowPeer(1))
	assert.Nil(t, f.lastAccess, "it has them already")
	require.NoError(t, d.Restore(mapped[0]))
	assert.Len(t, f.lastAccess, 2)
	f.lastAccess = nil
	_, err = d.Map(2 * device.MiB)
	require.NoError(t, err)
	assert.Len(t, f.lastAccess, 2)

	require.NoError(t, d.Close())
	assert.ErrorIs(t, d.AllowPeer(1), device.ErrClosed)
	assert.Empty(t, f.held)
}

func TestANilFunctionIsRefused(t *testing.T) {
	d, err := newFake(t).open(Config{})
	require.NoError(t, err)
	assert.ErrorIs(t, d.Do(nil), device.ErrInvalid)
	assert.ErrorIs(t, d.Bind(nil), device.ErrInvalid)
	require.NoError(t, d.Close())
}

func TestAFaultAtEachDriverCallLeaksNothing(t *testing.T) {
	for failAt := 1; ; failAt++ {
		f := newFake(t)
		f.failAt = failAt
		d, err := f.open(Config{Peers: []int{1}})
		if err == nil {
			var p device.Ptr
			if p, err = d.Map(2 * device.MiB); err == nil {
				if err = d.Unmap(p); err != nil {
					require.NoError(t, d.Unmap(p), "it goes on where it failed")
				}
			}
			assert.Equal(t, map[string]int{"context": 1}, f.held, "fault at %d of %v", failAt, f.calls)
			f.failAt = 0
			require.NoError(t, d.Close())
		}
		assert.Empty(t, f.held, "fault at %d of %v", failAt, f.calls)
		if err == nil {
			assert.Greater(t, failAt, 20)
			return
		}
		assert.ErrorIs(t, err, device.ErrOutOfMemory)
	}
}

func TestCloseLeavesTheContextToACallInProgress(t *testing.T) {
	f := newFake(t)
	d, err := f.open(Config{})
	require.NoError(t, err)
	require.NoError(t, d.Do(func() error {
		err := d.Close()
		assert.Equal(t, 1, f.held["context"])
		return err
	}))
	assert.Empty(t, f.held)
	assert.ErrorIs(t, d.Do(func() error { return nil }), device.ErrClosed)
}

func TestAGPUThatReadsGoMemoryInPlaceIsWaitedFor(t *testing.T) {
	f := newFake(t)
	d, err := f.open(Config{})
	require.NoError(t, err)
	f.calls = nil
	require.NoError(t, d.DefaultStream().Upload(1, []byte{1}))
	assert.Equal(t, []string{"push", "upload", "synchronize"}, f.calls)
}

func TestRefusals(t *testing.T) {
	f := newFake(t)
	d, err := f.open(Config{})
	require.NoError(t, err)
	_, err = d.WrapStream(streamPerThread)
	assert.ErrorContains(t, err, "CU_STREAM_PER_THREAD")
	_, err = d.WrapStream(6)
	assert.ErrorContains(t, err, "not in this GPU's primary context")
	s, err := d.WrapStream(5)
	require.NoError(t, err)
	assert.NoError(t, s.Close()) // the fake has no cuStreamDestroy
	legacy, err := d.WrapStream(streamLegacy)
	require.NoError(t, err)
	assert.Same(t, d.DefaultStream(), legacy)

	f.noPeers = true
	for _, c := range []Config{{Ordinal: 2}, {Ordinal: -1}, {Peers: []int{2}}, {Peers: []int{1}}} {
		_, err := f.open(c)
		assert.ErrorIs(t, err, device.ErrInvalid)
	}
	f.deviceCount = func(*int32) result { return success }
	_, err = f.open(Config{})
	assert.ErrorIs(t, err, ErrUnavailable)
}

func TestErrorsMatchThoseOfPackageDevice(t *testing.T) {
	kinds := map[int]error{1: device.ErrInvalid, 2: device.ErrOutOfMemory, 720: nil, 800: nil, 401: device.ErrInvalid, 901: device.ErrInvalid}
	for _, code := range []int{214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911} {
		kinds[code] = device.ErrFault
	}
	for code, want := range kinds {
		for _, kind := range []error{device.ErrInvalid, device.ErrOutOfMemory, device.ErrFault} {
			assert.Equal(t, errors.Is(want, kind), errors.Is(&Error{Code: code}, kind), "%d as %v", code, kind)
		}
	}
}

// The figures are those of cuda.h.
func TestStructLayout(t *testing.T) {
	var p properties
	assert.Equal(t, []uintptr{4, 8, 25, 32, 12},
		[]uintptr{unsafe.Offsetof(p.handleTypes), unsafe.Offsetof(p.location), unsafe.Offsetof(p.rdma), unsafe.Sizeof(p), unsafe.Sizeof(access{})})
}

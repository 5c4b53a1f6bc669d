//go:build gpu

package cuda

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/devicetest"
	"github.com/segalloc/segalloc/internal/dylib"
)

func openGPU(t *testing.T) *Device {
	d, err := Open(Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, d.Close()) })
	return d
}

// symbol binds a function that only tests call.
func symbol[F any](t *testing.T, library, name string) (fn F) {
	lib, err := dylib.Open(library)
	require.NoError(t, err)
	require.True(t, dylib.BindOptional(lib, &fn, name), name)
	return fn
}

// holdOnGPU makes s wait for a word of pinned host memory to become 1.
func holdOnGPU(t *testing.T, s device.Stream) func() {
	const atLeast = 0
	hostAlloc := symbol[func(**atomic.Uint32, uintptr, uint32) result](t, libraryName, "cuMemHostAlloc")
	waitValue := symbol[func(device.StreamID, *atomic.Uint32, uint32, uint32) result](t, libraryName, "cuStreamWaitValue32_v2")
	d := s.Device().(*Device)
	var flag *atomic.Uint32
	require.NoError(t, d.call("cuMemHostAlloc", func() result { return hostAlloc(&flag, 4, hostDeviceMapped) }))
	flag.Store(0)
	require.NoError(t, d.call("cuStreamWaitValue32", func() result { return waitValue(s.ID(), flag, 1, atLeast) }))
	// A call that wrongly waits for the stream fails its test, and does not hang it.
	release := sync.OnceFunc(func() { flag.Store(1) })
	time.AfterFunc(3*time.Second, release)
	t.Cleanup(release) // before the context, and the word with it, is gone
	return release
}

func TestGPUConformance(t *testing.T) {
	openGPU(t) // keeps the context alive between subtests
	devicetest.Run(t, devicetest.Backend{Open: func(t *testing.T) device.Device { return openGPU(t) }, Hold: holdOnGPU})
}

func TestGPUConformanceWithCuMemHostAlloc(t *testing.T) {
	openGPU(t)
	devicetest.Run(t, devicetest.Backend{Hold: holdOnGPU, Open: func(t *testing.T) device.Device {
		d := openGPU(t)
		d.hostForms = nil
		return d
	}})
}

func TestGPUMemoryHasTheFormNCCLWants(t *testing.T) {
	retain := symbol[func(*physicalID, device.Ptr) result](t, libraryName, "cuMemRetainAllocationHandle")
	describe := symbol[func(*properties, physicalID) result](t, libraryName, "cuMemGetAllocationPropertiesFromHandle")
	d := openGPU(t)
	p, err := d.Map(64 * device.MiB)
	require.NoError(t, err)
	var first, last physicalID
	var props properties
	require.NoError(t, d.Do(func() error {
		assert.Equal(t, success, retain(&first, p))
		assert.Equal(t, success, retain(&last, p.Add(64*device.MiB-1)))
		assert.Equal(t, success, describe(&props, first))
		assert.Equal(t, success, d.api.release(first))
		assert.Equal(t, success, d.api.release(last))
		return nil
	}))
	assert.Equal(t, first, last, "one physical allocation")
	assert.EqualValues(t, allocationPinned, props.kind)
	assert.NotZero(t, props.handleTypes&handlePosix)
	assert.Equal(t, d.form.props.rdma, props.rdma)
	t.Logf("%s: handle types %#x, RDMA %d", d.info.Name, props.handleTypes, props.rdma)
}

func TestGPUSharesPointersAndStreamsWithTheRuntime(t *testing.T) {
	const cudart = "libcudart.so"
	if _, err := dylib.Open(cudart); err != nil {
		t.Skip("no CUDA runtime: ", err)
	}
	create := symbol[func(*device.StreamID) int32](t, cudart, "cudaStreamCreate")
	memset := symbol[func(device.Ptr, int32, device.Size, device.StreamID) int32](t, cudart, "cudaMemsetAsync")
	destroy := symbol[func(device.StreamID) int32](t, cudart, "cudaStreamDestroy")
	current := symbol[func(*contextID) result](t, libraryName, "cuCtxGetCurrent")
	setCurrent := symbol[func(contextID) result](t, libraryName, "cuCtxSetCurrent")
	runtime.LockOSThread() // never unlocked: the runtime leaves its context on the thread

	d := openGPU(t)
	require.Equal(t, success, setCurrent(0)) // Bind, in an earlier test, may have left a context on this thread.
	p, err := d.Map(2 * device.MiB)
	require.NoError(t, err)
	var c contextID
	require.Equal(t, success, current(&c))
	assert.Zero(t, c, "our calls leave the thread as they found it")

	var id device.StreamID
	require.Zero(t, create(&id))
	require.Zero(t, memset(p, 42, 3, id))
	s, err := d.WrapStream(id)
	require.NoError(t, err)
	got := make([]byte, 3)
	require.NoError(t, s.Download(t.Context(), got, p))
	assert.Equal(t, []byte{42, 42, 42}, got)
	require.NoError(t, s.Close())
	assert.Zero(t, destroy(id), "closing the wrapper leaves the stream alive")
}

func TestGPUAllocatorWaitsForABusyStream(t *testing.T) {
	a, err := alloc.New(openGPU(t), alloc.WithTimeout(200*time.Millisecond))
	require.NoError(t, err)
	side, err := a.NewStream()
	require.NoError(t, err)
	get := func(value byte) alloc.Block {
		b, err := a.Alloc(64*device.MiB, nil)
		require.NoError(t, err)
		require.NoError(t, a.DefaultStream().Fill(b, value))
		require.NoError(t, a.DefaultStream().Synchronize(t.Context()))
		return b
	}
	src, dst := get(1), get(0)
	release := holdOnGPU(t, side.Raw())
	defer release()
	require.NoError(t, side.Copy(dst, src))
	require.NoError(t, a.Free(src))
	assert.ErrorIs(t, a.EmptyCache(), alloc.ErrBusy)
	other := get(2)
	assert.NotEqual(t, src.Ptr(), other.Ptr())

	release()
	got := make([]byte, 2)
	require.NoError(t, side.Download(t.Context(), got, dst))
	assert.Equal(t, []byte{1, 1}, got)
	require.NoError(t, a.Free(other))
	assert.Zero(t, testing.AllocsPerRun(1000, func() {
		if b, err := a.Alloc(3*device.MiB, nil); err != nil || a.Free(b) != nil {
			t.Error("a hit failed")
		}
	}))
	require.NoError(t, a.EmptyCache())
	assert.Equal(t, 64*device.MiB, a.Stats().ReservedBytes.All.Current)
	assert.NoError(t, a.Close())
}

package gpus

import (
	"maps"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// XLA allocates on one stream for each GPU of a client. It captures only other streams, and destroys that one only with the client.
var xlaStreams struct {
	kept atomic.Pointer[map[device.StreamID]*GPU] // The map is read with no lock, and copied for each change.

	mu         sync.Mutex // It is held while kept changes.
	destroying int        // This many clients are being destroyed, and no stream is kept meanwhile.
}

func keptStreams() map[device.StreamID]*GPU {
	if kept := xlaStreams.kept.Load(); kept != nil {
		return *kept
	}
	return nil
}

// AllocForXLA is AllocAsync for XLA, which lets nothing be freed meanwhile. So it collects no garbage.
func AllocForXLA(out *uint64, size, stream uintptr) Result {
	id := device.StreamID(stream)
	gpu := keptStreams()[id]
	if gpu == nil {
		var err error
		if gpu, err = keep(id); err != nil {
			return ResultOf(err)
		}
	}
	xlaRequests.Add(1)
	defer xlaRequests.Add(-1)
	p, err := gpu.byAddress.Alloc(device.Size(size), id)
	*out = uint64(p)
	return ResultOf(err)
}

// FreeForXLA is FreeAsync, and finds the GPU by the stream.
func FreeForXLA(p uint64, stream uintptr) (r Result, ours bool) {
	id := device.StreamID(stream)
	if gpu := keptStreams()[id]; gpu != nil {
		if err := gpu.byAddress.FreeOn(device.Ptr(p), id); !isElsewhere(err) {
			return ResultOf(err), true
		}
	}
	return FreeAsync(p, stream)
}

func keep(id device.StreamID) (*GPU, error) {
	gpu, err := Current()
	xlaStreams.mu.Lock()
	defer xlaStreams.mu.Unlock()
	if err != nil || xlaStreams.destroying > 0 {
		return gpu, err
	}
	if err := gpu.byAddress.KeepStream(id); err != nil {
		return nil, err
	}
	next := map[device.StreamID]*GPU{id: gpu}
	maps.Copy(next, keptStreams())
	xlaStreams.kept.Store(&next)
	return gpu, nil
}

// WhileDestroyingXLA calls destroy with none of XLA's streams kept, since nothing tells which of them are that client's.
func WhileDestroyingXLA(destroy func()) {
	xlaStreams.mu.Lock()
	xlaStreams.destroying++
	for id, gpu := range keptStreams() {
		gpu.byAddress.ReleaseStream(id)
	}
	xlaStreams.kept.Store(nil)
	xlaStreams.mu.Unlock()

	destroy()

	xlaStreams.mu.Lock()
	defer xlaStreams.mu.Unlock()
	xlaStreams.destroying--
}

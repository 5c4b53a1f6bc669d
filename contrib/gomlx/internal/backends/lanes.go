package backends

import (
	"fmt"

	"github.com/segalloc/segalloc/contrib/gomlx/internal/gpus"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/seam"
	"github.com/segalloc/segalloc/device/cuda"
)

// The cuda back end runs each execution on one of a few streams, which it calls lanes. At a lane's first capture of a large
// graph, the back end gives that lane more streams and events, to which the capture forks. Executions on the other lanes
// read the list of those streams with no lock, which is a data race. The back end leaves a complete list alone, so the
// adapter fills every lane's lists before the first execution.

// These are the back end's own counts and flags.
const (
	forkStreamsPerLane = 8
	forkEventsPerLane  = forkStreamsPerLane + 1
	streamNonBlocking  = 1
	eventDisableTiming = 2
)

// createFunc is cuStreamCreate or cuEventCreate.
type createFunc = func(out *uintptr, flags uint32) gpus.Result

// prepareLanes makes the fork streams and events of a new back end, whose Finalize destroys them.
func prepareLanes(backend seam.Struct, gpu *gpus.GPU) error {
	api := backend.In("api")
	createStream := seam.Field[createFunc](api, "cuStreamCreate")
	createEvent := seam.Field[createFunc](api, "cuEventCreate")
	var streamLists, eventLists []*[]uintptr
	for _, lane := range backend.Elements("allLanes") {
		streamLists = append(streamLists, seam.Field[[]uintptr](lane, "forkStreams"))
		eventLists = append(eventLists, seam.Field[[]uintptr](lane, "forkEvents"))
	}
	if err := backend.Err(); err != nil {
		return cudaModule.Refuse(err)
	}
	return gpu.Memory.Device().(*cuda.Device).Do(func() error {
		if err := fill(streamLists, forkStreamsPerLane, *createStream, streamNonBlocking); err != nil {
			return err
		}
		return fill(eventLists, forkEventsPerLane, *createEvent, eventDisableTiming)
	})
}

// fill adds new handles to each list until it has count of them.
func fill(lists []*[]uintptr, count int, create createFunc, flags uint32) error {
	for _, list := range lists {
		for len(*list) < count {
			var handle uintptr
			if r := create(&handle, flags); r != gpus.Success {
				return fmt.Errorf("gomlx: making the back end's streams and events: CUDA error %d", r)
			}
			*list = append(*list, handle)
		}
	}
	return nil
}

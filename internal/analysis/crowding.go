package analysis

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// gpuSizes has the sizes in GiB of the GPUs that models are commonly run on, in order.
var gpuSizes = []device.Size{8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 141, 192, 288}

// fitsNoGPU reports whether an allocator that had a whole GPU would have got more than the given bytes, whichever GPU it was.
// Error correction and the driver take up to a twelfth of a GPU, and a process's context and libraries up to 1 GiB more.
func fitsNoGPU(had device.Size) bool {
	i := slices.IndexFunc(gpuSizes, func(gib device.Size) bool { return gib*device.GiB >= had })
	if i < 0 {
		return false
	}
	size := gpuSizes[i] * device.GiB
	return had < size-size/12-device.GiB
}

// limitHint is a reason to think that a request failed for want of a part of the device, and not of the whole.
type limitHint struct{ summary, advice string }

// hintAtLimit returns no hint unless memory was full, since the findings then say all that the file shows.
func (q *explainer) hintAtLimit() limitHint {
	if q.request == nil || q.supposed() || q.find(Full) < 0 || q.find(Outside) >= 0 || q.bounds.pool || q.bounds.high == 0 {
		return limitHint{}
	}
	if q.request.Size > slices.Max(gpuSizes)*device.GiB { // No device would have served it.
		return limitHint{}
	}
	free := q.Failure.DeviceFree
	had := q.Reserved + free
	switch {
	case q.bounds.cap && free >= q.segment()+driverSlack:
		setting := q.either("torch.cuda.set_per_process_memory_fraction or per_process_memory_fraction", "the allocator's limit")
		return limitHint{advice: fmt.Sprintf("Raise the cap, which %s sets: the device had %v free.", setting, free)}
	case !q.bounds.cap && q.own.Capacity == 0 && fitsNoGPU(had):
		return limitHint{
			summary: fmt.Sprintf("The allocator could get only %v, which is the size of no common GPU: other processes or a cap may have the rest.", had),
			advice: fmt.Sprintf("If the GPU is larger than %v, look for other processes with nvidia-smi, and for a cap such as MIG's or a container's. "+
				"Other frameworks and libraries in this process count too.", had),
		}
	}
	return limitHint{}
}

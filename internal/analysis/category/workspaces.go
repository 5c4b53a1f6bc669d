package category

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
)

// isWorkspaceSize reports whether PyTorch by default gives cuBLAS a workspace of this size: that of
// Hopper and later GPUs, that of earlier ones, or that of cuBLASLt.
func isWorkspaceSize(size device.Size) bool {
	return size == 32*device.MiB || size == 8*device.MiB+128*device.KiB || size == device.MiB
}

// mayBeWorkspaces reports whether n blocks of a size can all be workspaces: one for the program's thread, and one for autograd's.
func mayBeWorkspaces(size device.Size, n int) bool { return isWorkspaceSize(size) && n <= 2 }

// findWorkspaces finds the workspaces of cuBLAS where there are no C++ frames to name them. A thread makes its
// workspaces at its first matrix product and never frees them, so each direction has at most one of a size.
func (j *judge) findWorkspaces(categories map[*timeline.Block]Category) {
	type direction struct {
		kind Kind
		size device.Size
	}
	lasting := map[direction][]*timeline.Block{}
	for i := range j.t.Blocks {
		b := &j.t.Blocks[i]
		if categories[b] == Workspaces {
			return
		}
		if !j.lasts(b) || !isWorkspaceSize(b.Requested) {
			continue
		}
		made := j.passes.at(b.From)
		switch category := categories[b]; {
		case category == Parameters, category == Unknown && b.From < j.setUp:
			lasting[direction{NoPass, b.Requested}] = append(lasting[direction{NoPass, b.Requested}], b)
		case category == Gradients && made.kind == Backward && made.from == j.backward[0].from:
			lasting[direction{Backward, b.Requested}] = append(lasting[direction{Backward, b.Requested}], b)
		case category == Outputs, category == Activations && (b.From == 0 || b.From < j.ends[0]):
			lasting[direction{Forward, b.Requested}] = append(lasting[direction{Forward, b.Requested}], b)
		}
	}
	for d, blocks := range lasting {
		// Gradients of the same size last too if they are zeroed in place, but then there is one for each parameter.
		surplus := d.kind == Backward && (len(blocks) > len(lasting[direction{NoPass, d.size}]) || j.gradientsAreFreed(categories))
		if surplus || d.kind == Forward && (len(blocks) == 1 || blocks[0].From > 0 && len(j.backward) > 1 && blocks[1].From > j.backward[1].from) {
			categories[blocks[0]] = Workspaces
		}
	}
}

// gradientsAreFreed reports whether any gradient of the first backward pass is freed later.
func (j *judge) gradientsAreFreed(categories map[*timeline.Block]Category) bool {
	for b := range j.t.AllocatedBetween(j.backward[0].from, j.backward[0].until-1) {
		if categories[b] == Gradients && !j.lasts(b) && b.Size >= device.MiB {
			return true
		}
	}
	return false
}

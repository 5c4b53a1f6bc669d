// Package gomlx has GoMLX take all its GPU memory from segalloc. To import it is enough:
//
//	import _ "github.com/segalloc/segalloc/contrib/gomlx"
//
// From then on compute.New and compute.NewWithConfig return GoMLX's own back ends, "cuda" and "xla", with
// their calls for memory redirected. If a back end's version lacks what that takes, they return an error that names it.
// An XLA plug-in that is not for CUDA is left as it is. Without cgo, or with the build tag noxla, XLA is left out.
//
// Neither back end has a call that sets an allocator. On "cuda", the adapter sets unexported fields of the back end's
// table of driver functions. On XLA, it chooses the allocator cuda_async, and replaces the two driver functions that
// the plug-in looks up for it. It then checks that a buffer really comes from segalloc and goes back there.
//
// When memory runs out, tensors that are garbage are collected, and the request is made again.
// If it still fails, GoMLX's error carries the allocator's explanation.
package gomlx

import (
	"github.com/gomlx/compute"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/backends"
	"github.com/segalloc/segalloc/contrib/gomlx/internal/gpus"
)

// The back ends' packages have registered themselves by now, since this one imports them.
func init() {
	for name, constructor := range backends.Constructors() {
		compute.Register(name, constructor)
	}
}

// Memory returns the allocator that GoMLX uses on a GPU, for its statistics, limit, snapshots and communicators.
// All back ends of the process share it. It need not be closed, and if it is, GoMLX can have no more memory there.
//
// The allocator is opened on first use, with the settings in SEGALLOC_CONF. Options are accepted
// only by a call that comes first, before any back end has used the GPU.
func Memory(ordinal int, options ...alloc.Option) (*segalloc.Memory, error) {
	gpu, err := gpus.Open(ordinal, options...)
	if err != nil {
		return nil, err
	}
	return gpu.Memory, nil
}

// Package gpus holds the process's allocators, one for each GPU, and answers the driver's calls for memory with them.
// They are global because the back ends' tables of driver functions are.
package gpus

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/streamalloc"
)

// GPU is one GPU's allocator.
type GPU struct {
	Memory *segalloc.Memory

	ordinal   int
	byAddress *streamalloc.Allocator
	direct    *alloc.Pool   // It has the blocks of cuMemAlloc.
	idle      *alloc.Stream // It never has work, so any stream can use its blocks at once.
}

var (
	opening sync.Mutex
	opened  atomic.Pointer[[]*GPU] // The slice is read with no lock, and copied for each change.
)

func all() []*GPU {
	if list := opened.Load(); list != nil {
		return *list
	}
	return nil
}

func find(ordinal int) *GPU {
	for _, gpu := range all() {
		if gpu.ordinal == ordinal {
			return gpu
		}
	}
	return nil
}

// Open returns a GPU's allocator, and opens it if need be. Options are an error if it is open already.
func Open(ordinal int, options ...alloc.Option) (*GPU, error) {
	if gpu := find(ordinal); gpu != nil && len(options) == 0 {
		return gpu, nil
	}
	opening.Lock()
	defer opening.Unlock()
	switch gpu := find(ordinal); {
	case gpu != nil && len(options) > 0:
		return nil, fmt.Errorf("gomlx: %w: the allocator of GPU %d is open already; give its options before making a back end", alloc.ErrInvalid, ordinal)
	case gpu != nil:
		return gpu, nil
	}
	collectFirst := alloc.WithOOMHandler(func(*alloc.OOMError) bool { return collectIfUseful() })
	mem, err := segalloc.Open(segalloc.CUDA, ordinal, append([]alloc.Option{collectFirst}, options...)...)
	if err != nil {
		return nil, fmt.Errorf("gomlx: %w", err)
	}
	gpu := &GPU{Memory: mem, ordinal: ordinal, byAddress: streamalloc.New(mem.Allocator)}
	if err := gpu.openDirect(); err != nil {
		return nil, errors.Join(fmt.Errorf("gomlx: %w", err), mem.Close())
	}
	opened.Store(new(append(slices.Clip(all()), gpu)))
	return gpu, nil
}

// openDirect makes the pool for what a back end takes with cuMemAlloc. Those are its own workspaces, which
// are few and large, and are freed only in order to grow. So they get whole segments that fit them, and none is cached.
func (gpu *GPU) openDirect() (err error) {
	if gpu.idle, err = gpu.Memory.NewStream(); err == nil {
		gpu.direct, err = gpu.Memory.NewPool("workspaces", alloc.PoolPolicy(alloc.Tight), alloc.PoolPages(false))
	}
	return err
}

// Block returns size bytes at p, as a part of the live block that holds them.
func Block(p device.Ptr, size device.Size) (alloc.Block, error) {
	for _, gpu := range all() {
		if b := gpu.byAddress.Lookup(p); b.Size() > 0 {
			return b.Slice(device.Size(p-b.Ptr()), size)
		}
	}
	return alloc.Block{}, fmt.Errorf("%w holds %v", streamalloc.ErrNoBlock, p)
}

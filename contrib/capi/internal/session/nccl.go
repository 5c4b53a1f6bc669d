package session

import (
	"context"
	"sync"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/hooks"
)

// Adopter attaches a communicator that the application has made.
type Adopter func(context.Context, *hooks.Hooks, nccl.Handle) (*comm.Comm, error)

// NCCL is the process's NCCL, which is loaded on first use.
type NCCL struct {
	mu  sync.Mutex
	lib *nccl.Library
}

// Adopt is an [Adopter].
func (n *NCCL) Adopt(ctx context.Context, h *hooks.Hooks, handle nccl.Handle) (*comm.Comm, error) {
	if _, err := asGPU(h.Allocator().Device()); err != nil {
		return nil, err
	}
	lib, err := n.load()
	if err != nil {
		return nil, err
	}
	return lib.Adopt(ctx, h, handle)
}

// AsyncError is [nccl.Library.AsyncError].
func (n *NCCL) AsyncError(handle nccl.Handle) (int32, error) {
	if handle == 0 {
		return 0, invalid("the communicator is NULL")
	}
	lib, err := n.load()
	if err != nil {
		return 0, err
	}
	return lib.AsyncError(handle), nil
}

func (n *NCCL) load() (_ *nccl.Library, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.lib == nil {
		n.lib, err = nccl.Load("")
	}
	return n.lib, err
}

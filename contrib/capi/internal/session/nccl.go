package session

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync"

	"github.com/ebitengine/purego"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/hooks"
)

// Adopter attaches a communicator that the application has made.
type Adopter func(context.Context, *hooks.Hooks, nccl.Handle) (*comm.Comm, error)

// rtldNoLoad is Linux's RTLD_NOLOAD, which purego does not name.
const rtldNoLoad = 4

// NCCL is the program's own NCCL, which is looked up on first use.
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
	if n.lib != nil {
		return n.lib, nil
	}
	// Only the copy of NCCL that made a communicator can be given it, and the program has loaded that copy already.
	path := cmp.Or(os.Getenv(nccl.PathVariable), "libnccl.so.2")
	if _, err := purego.Dlopen(path, purego.RTLD_LAZY|rtldNoLoad); err != nil {
		return nil, fmt.Errorf("%w: the program has not loaded %s, so that library did not make the communicator; "+
			"link NCCL as a shared library, and set %s to its path", nccl.ErrNotFound, path, nccl.PathVariable)
	}
	n.lib, err = nccl.Load(path)
	return n.lib, err
}

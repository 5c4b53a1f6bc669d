package comm

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

// Engine is one rank in a library of collectives. Revoke and Err can be called
// at any time; the others that do anything are called one at a time.
type Engine interface {
	hooks.Target
	Rank() int
	Size() int

	// Launch enqueues op on its stream. It may block on the peers.
	Launch(ctx context.Context, op Op) error
	// Settle waits until calls that the application made itself have been enqueued.
	Settle() error
	// Err returns a failure that happened in the background, such as a lost peer.
	Err() error

	// These are as in [hooks.Communicator].
	Revoke() error
	Abort() error
	Owned() bool
	Close() error
}

// Abandoner is an [Engine] that cannot safely be destroyed if a graph with its
// collectives still existed, or still ran, when it was revoked.
type Abandoner interface {
	// Abandon is then called in place of Abort. It reports whether it has left its own memory allocated.
	Abandon() (leaked bool, err error)
}

// lastLook bounds the look at unfinished work before a revoke: a driver that is
// blocked by the very hang being aborted must not hold the revoke up.
const lastLook = 100 * time.Millisecond

// target is a Comm as the hooks see it: the engine, and what is known of its work.
type target struct {
	Engine
	comm *Comm
}

func (t target) Busy() bool {
	c := t.comm
	if !c.pollAll() || slices.ContainsFunc(c.openGraphs(), (*alloc.Graph).Busy) {
		return true
	}
	// After a launch that was cut short, or the application's own calls, there
	// may be work that no Work stands for.
	return c.revoked.Load() && (c.interrupted.Load() || !t.Owned())
}

func (t target) Revoke() error {
	// Work that has finished by now has not failed.
	looked := make(chan struct{})
	var gone atomic.Pointer[[]*alloc.Graph]
	go func() {
		defer close(looked)
		t.comm.pollAll()
		gone.Store(t.comm.endGraphs())
	}()
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	_ = poll.Closed(ctx, looked)

	t.comm.revoked.Store(true)
	if t.comm.goneAtRevoke = gone.Load(); t.comm.goneAtRevoke != nil {
		time.Sleep(graphNotice)
	}
	return t.Engine.Revoke()
}

func (t target) Abort() error {
	c := t.comm
	err := c.outliveGraphs()
	abandoner, ok := t.Engine.(Abandoner)
	if !ok || c.graphs.Load() == c.goneAtRevoke {
		return errors.Join(err, t.Engine.Abort())
	}
	leaked, abandonErr := abandoner.Abandon()
	if leaked {
		c.alloc.Logger().Warn("a graph outlasted the revoke, so the communicator's own memory cannot be freed",
			"communicator", c.name, "to_avoid", "set NCCL_GRAPH_REGISTER=0")
	}
	return errors.Join(err, abandonErr)
}

func (t target) Close() error {
	if !t.Owned() { // it lives on, and so may the application's graphs
		return errors.Join(t.comm.destroyGraphs(), t.Engine.Close())
	}
	return errors.Join(t.comm.outliveGraphs(), t.Engine.Close())
}

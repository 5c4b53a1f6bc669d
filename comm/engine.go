package comm

import (
	"context"
	"errors"
	"slices"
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
	go func() {
		defer close(looked)
		t.comm.pollAll()
		_ = t.comm.destroyGraphs() // Abort tries again, and reports it
	}()
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	_ = poll.Closed(ctx, looked)

	t.comm.revoked.Store(true)
	return t.Engine.Revoke()
}

func (t target) Abort() error { return errors.Join(t.comm.outliveGraphs(), t.Engine.Abort()) }

func (t target) Close() error {
	if !t.Owned() { // it lives on, and so may the application's graphs
		return errors.Join(t.comm.destroyGraphs(), t.Engine.Close())
	}
	return errors.Join(t.comm.outliveGraphs(), t.Engine.Close())
}

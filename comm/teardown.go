package comm

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/poll"
)

// target is a Comm as the hooks see it: the engine, and what is known of its work.
type target struct {
	Engine
	comm *Comm
}

// Err passes no failure on, since the Comm tells the attachment of those that matter.
func (t target) Err() error {
	select {
	case <-t.comm.made:
		t.comm.notice()
	default:
	}
	return nil
}

func (t target) Busy() bool {
	c := t.comm
	if !c.reap() || slices.ContainsFunc(c.openGraphs(), isBusy) {
		return true
	}
	// After a launch that was cut short, or the application's own calls, there
	// may be work that no Work stands for.
	return c.revoked.Load() && (c.interrupted.Load() || !t.Owned())
}

func (t target) Revoke() error {
	c := t.comm
	<-c.made
	// Work that has finished by now has not failed.
	looked := make(chan struct{})
	var gone atomic.Pointer[[]*alloc.Graph]
	go func() {
		defer close(looked)
		c.reap()
		gone.Store(c.endGraphs())
	}()
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	_ = poll.Closed(ctx, looked)

	c.notice()
	c.fail(errByChoice)
	f := c.failure.Load()
	<-f.ready
	c.alert(f)
	c.revoked.Store(true)
	if c.goneAtRevoke = gone.Load(); c.goneAtRevoke != nil {
		time.Sleep(graphNotice)
	}
	return t.Engine.Revoke()
}

func (t target) Abort() error {
	c := t.comm
	defer c.end()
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
	c := t.comm
	<-c.made
	c.unfollow() // its work is over, so what the peers do now is no failure
	defer c.end()
	if !t.Owned() { // it lives on, and so may the application's graphs
		return errors.Join(c.destroyGraphs(), t.Engine.Close())
	}
	return errors.Join(c.outliveGraphs(), t.Engine.Close())
}

// end follows the engine's. If the stream is still behind other work, the watchdog does the release.
func (c *Comm) end() {
	c.unfollow()
	c.lane.part(c)
	_ = poll.For(lastLook, func() (bool, error) { return c.release(), nil })
}

// releaseTries bounds the attempts of a release that the driver fails. Nobody else could make another.
const releaseTries = 3

// release gives back the stream, the events and the scratch memory, if the device is done with them.
func (c *Comm) release() bool {
	if c.gaveBack.Load() {
		return true
	}
	if !c.reap() || !c.scratch.turn.TryLock() {
		return false
	}
	defer c.scratch.turn.Unlock()
	err := c.stream.Close()
	if errors.Is(err, alloc.ErrBusy) {
		return false
	}
	if err == nil {
		err = c.scratch.release(c.alloc.Device())
	}
	if unlessGone(err) != nil {
		if c.scratch.failures++; c.scratch.failures < releaseTries {
			return false
		}
	}
	c.gaveBack.Store(true)
	c.returnEvents(c.launcher.gate)
	if err = errors.Join(unlessGone(err), c.closeEvents()); err != nil {
		c.alloc.Logger().Error("cannot release what a communicator held", "communicator", c.name, "error", err)
	}
	return true
}

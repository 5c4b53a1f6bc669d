package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/poll"
)

// target is a Comm as the hooks see it: the engine, and what is known of its work.
type target struct {
	Engine
	comm *Comm
}

func (t target) TakesSpans() bool { return t.comm.TakesSpans() }

func (t target) RegisterSpan(segments []alloc.Segment) (hooks.Handle, error) {
	return t.comm.features.RegisterSpan(segments)
}

// Err passes no failure on, since the Comm tells the attachment of those that matter.
func (t target) Err() error {
	select {
	case <-t.comm.attached:
		t.comm.pollFailure()
	default:
	}
	return nil
}

func (t target) Busy() bool {
	c := t.comm
	if !c.reap() || slices.ContainsFunc(c.graphs.open(), isBusy) {
		return true
	}
	// After a launch that was cut short, or the application's own calls, there
	// may be work that no Work stands for.
	return c.reached(revoked) && (c.launcher.cutShort.Load() || !t.Owned())
}

func (t target) Revoke() error {
	c := t.comm
	<-c.attached
	// Work that has finished by now has not failed.
	reaped := make(chan struct{})
	var gone atomic.Pointer[[]*alloc.Graph]
	go func() {
		defer close(reaped)
		c.reap()
		gone.Store(c.graphs.end())
	}()
	ctx, cancel := context.WithTimeout(context.Background(), pollTimeout)
	defer cancel()
	_ = poll.Closed(ctx, reaped)

	c.pollFailure()
	c.fail(errByChoice)
	f := c.failure.Load()
	<-f.ready
	c.alert(f)
	c.advance(revoked)
	if c.graphs.endedAtRevoke = gone.Load(); c.graphs.endedAtRevoke != nil {
		time.Sleep(graphNotice)
	}
	c.inRevoke.Store(true)
	defer c.inRevoke.Store(false)
	return t.Engine.Revoke()
}

// explainUnfinished adds to the error of a teardown that has not ended what it waits for, and what the application must do.
func (c *Comm) explainUnfinished(err error) error {
	if err == nil || poll.IsClosed(c.Done()) {
		return err
	}
	if names := c.graphs.remaining(); len(names) > 0 {
		err = fmt.Errorf("%w; it cannot end until the graphs that hold its collectives are destroyed: %s", err, strings.Join(names, ", "))
	}
	adopted := !c.engine.Owned()
	switch {
	case c.inRevoke.Load() && adopted:
		err = fmt.Errorf("%w; its revoke may be waiting for its other ranks in this process, which must be aborted too (see comm.Ranks.Abort)", err)
	case c.inRevoke.Load():
		err = fmt.Errorf("%w; its revoke has not returned, as when a peer on this machine is stopped", err)
	case adopted && !c.reached(revoked):
		err = fmt.Errorf("%w; do not destroy the communicator until Done is closed", err)
	}
	return err
}

func (t target) Abort() error {
	c := t.comm
	defer c.end()
	graphsErr := c.graphs.outlive()
	err := c.abortEngine()
	if err == nil {
		c.aftermath.destroyed.Store(true)
		c.awaitPeers()
	}
	return errors.Join(graphsErr, err)
}

func (c *Comm) abortEngine() error {
	if c.features.Abandon == nil || !c.graphs.outlastedRevoke() {
		return c.engine.Abort()
	}
	leaked, err := c.features.Abandon()
	if leaked {
		c.alloc.Logger().Warn("a graph outlasted the revoke, so the communicator's own memory cannot be freed",
			"communicator", c.name, "to_avoid", "set NCCL_GRAPH_REGISTER=0")
	}
	return err
}

// peersWait is how long an abort waits for the peers to stop. They began theirs at about the same time.
const peersWait = time.Second

// awaitPeers lets an application that is near its memory limit have the blocks of failed work back when its abort returns.
func (c *Comm) awaitPeers() {
	f := c.failure.Load()
	for start := time.Now(); f.fault && f.Peers() == failure.MayWrite && time.Since(start) < peersWait; {
		time.Sleep(time.Millisecond)
	}
}

func (t target) Close() error {
	c := t.comm
	<-c.attached
	c.unfollow() // its work is over, so what the peers do now is no failure
	defer c.end()
	if !t.Owned() { // it lives on, and so may the application's graphs
		return errors.Join(c.graphs.destroy(), t.Engine.Close())
	}
	return errors.Join(c.graphs.outlive(), t.Engine.Close())
}

// end follows the engine's. If the stream is still behind other work, the watchdog does the release.
func (c *Comm) end() {
	c.unfollow()
	c.log.Leave()
	c.advance(destroyed)
	_ = poll.For(pollTimeout, func() (bool, error) { return c.release(), nil })
}

// releaseTries bounds the attempts of a release that the driver fails. Nobody else could make another.
const releaseTries = 3

// release gives back the stream, the events and the scratch memory, if the device is done with them.
func (c *Comm) release() bool {
	if c.reached(released) {
		return true
	}
	if !c.reap() {
		return false
	}
	select {
	case c.scratch.turn <- struct{}{}:
		defer func() { <-c.scratch.turn }()
	default:
		return false
	}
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
	c.advance(released)
	c.returnEvents(c.launcher.gate)
	if err = errors.Join(unlessGone(err), c.closeEvents()); err != nil {
		c.alloc.Logger().Error("cannot release what a communicator held", "communicator", c.name, "error", err)
	}
	return true
}

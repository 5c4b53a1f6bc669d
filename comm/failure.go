package comm

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// noticeWait bounds the writing of a dump. On one machine it bounds the telling of the peers too, since the engine can tell those without a wait.
const noticeWait = time.Second

// errByChoice is the cause that Abort gives.
var errByChoice = fmt.Errorf("%w by the application", ErrAborted)

// groupFailure is why a group is out of use. From the moment that a group has one, no more of its work succeeds.
// Blocks and streams keep it as their [failure.Record], so it must not refer to the communicator.
type groupFailure struct {
	group  string // This is the communicator's name.
	cause  error
	fault  bool // The failure is more than a rank that has left with nothing unfinished.
	aborts bool // The communicator is aborted because of it, and not only put out of use.

	ready chan struct{} // It is closed once the dump has been written, and err is set.
	err   error         // This is what the application gets.

	reported, handled atomic.Bool
	aftermath         *aftermath
}

// aftermath is what a failure needs to know of its communicator's end, and may outlive the communicator.
type aftermath struct {
	peersStopped func() bool // This is Features.PeersStopped.
	destroyed    atomic.Bool // Until the engine has been destroyed, its own network card may write too.

	order *deviceorder.Order
	// groupsAtEnd is how many groups the device had ever had when the application first ended this one. It is 0 until then.
	groupsAtEnd atomic.Uint64
}

// replaced reports whether the application has ended the group, and has made another on the device since.
func (a *aftermath) replaced() bool {
	atEnd := a.groupsAtEnd.Load()
	return atEnd != 0 && a.order.Joined() > atEnd
}

func (f *groupFailure) error() error {
	<-f.ready
	return fmt.Errorf("%s: %w", f.group, f.err)
}

func (f *groupFailure) Report() error {
	f.reported.Store(true)
	return f.error()
}

func (f *groupFailure) Cause() error { return fmt.Errorf("%s: %w", f.group, f.cause) }

func (f *groupFailure) Reported() bool { return f.reported.Load() }

func (f *groupFailure) Handled() bool { return f.handled.Load() || f.aftermath.replaced() }

func (f *groupFailure) Peers() failure.Peers {
	switch {
	case f.aftermath.peersStopped == nil:
		return failure.Unknown
	case f.aftermath.destroyed.Load() && f.aftermath.peersStopped():
		return failure.Stopped
	}
	return failure.MayWrite
}

// Fail puts the group out of use, as a timeout does: the watchdog dumps its recent
// operations, tells the peers and aborts it. It does not wait. The first cause stays.
// An adopted communicator without [WithTimeout] is only put out of use.
func (c *Comm) Fail(cause error) {
	if !poll.IsClosed(c.Done()) {
		c.fail(cause)
	}
}

// fail does not block, and takes only innermost locks.
func (c *Comm) fail(cause error) {
	if cause == nil || c.hasFailed() {
		return
	}
	// A cause that merely wraps one of these tells of the end of some other group.
	peer, _ := cause.(*PeerError)    //nolint:errorlint // see above
	byChoice := cause == errByChoice //nolint:errorlint // see above
	orderly := byChoice || peer != nil && !peer.Fault && !peer.Died
	f := &groupFailure{
		group: c.name, cause: cause, fault: !orderly || c.oldest() != nil, aborts: byChoice || c.abortsOnFailure(),
		ready: make(chan struct{}), err: cause, aftermath: c.aftermath,
	}
	if !c.failure.CompareAndSwap(nil, f) {
		return
	}
	c.log.Fail(cause.Error())
	if !byChoice && (f.fault || !f.aborts) {
		friend.Of(c.attachment).Fail(cause)
	}
	close(c.failed)
	c.order.Leave()
	if !f.aborts {
		close(f.ready)
		return
	}
	var d *flight.Dump
	if f.fault { // This cannot wait, since a peer that has told this rank goes on to revoke, and that sets stuck work going.
		d = c.recentOperations()
	}
	go c.dumpAndAbort(f, d, byChoice)
}

// abortsOnFailure is false for an adopted communicator that Attach has not returned, since that one is the application's to destroy.
func (c *Comm) abortsOnFailure() bool {
	if !c.reached(running) {
		return c.engine.Owned()
	}
	return c.watched
}

func (c *Comm) dumpAndAbort(f *groupFailure, d *flight.Dump, byChoice bool) {
	aborted := new(AbortError)
	if !byChoice {
		aborted.Cause = f.cause
	}
	if d != nil {
		d.Reason = f.cause.Error()
		aborted.Dump = c.writeDump(d)
		c.alloc.Logger().Error("aborting a communicator", "communicator", c.name, "cause", f.cause, "dump", aborted.Dump)
	}
	f.err = aborted
	close(f.ready)
	_ = c.attachment.Abort(context.Background()) // The owner's Close or Abort returns the outcome.
}

// explain returns the group's failure if it has one, and otherwise err, with the group's name.
// The result is for the application. It must be called with no lock held.
func (c *Comm) explain(err error) error {
	if f := c.failure.Load(); f != nil {
		return f.Report()
	}
	return c.named(err)
}

// noteEnd is for an application that ends the group. If the application has been given the failure before, it has now
// dealt with it. If not, as in a signal handler, the streams must still report it, until the application makes a new group.
func (c *Comm) noteEnd() {
	c.aftermath.groupsAtEnd.CompareAndSwap(0, c.aftermath.order.Joined())
	if f := c.failure.Load(); f != nil && f.reported.Load() {
		f.handled.Store(true)
	}
}

// markHandled is for an application that has made a new group in place of this one.
func (c *Comm) markHandled() {
	if f := c.failure.Load(); f != nil {
		f.handled.Store(true)
	}
}

// pollFailure takes up a failure that the engine or the hooks have met in the background.
func (c *Comm) pollFailure() {
	if !c.hasFailed() && !poll.IsClosed(c.Done()) {
		c.fail(c.engine.Err())
		c.fail(friend.Of(c.attachment).Failure())
	}
}

// upToDate reports whether this rank would know by now of any peer that has revoked. Across machines, that takes the link's lease.
func (c *Comm) upToDate() bool {
	leased, err := true, error(nil)
	switch {
	case c.features.Leased != nil:
		leased, err = c.features.Leased()
	case c.link != nil && !c.features.OneMachine:
		leased, err = c.link.Leased(c.members)
	}
	c.fail(err)
	return leased
}

// follow has the group fail when a peer dies or aborts.
func (c *Comm) follow() {
	c.unfollow = func() {}
	if c.link != nil {
		c.unfollow = sync.OnceFunc(c.link.Follow(c.id, c.Members(), func(notice PeerError) { c.fail(&notice) }))
	}
}

// alert tells the peers, before a revoke. A kernel that is revoked lets its peers' kernels
// end as if all were well, so each must know by then that what ends has failed.
func (c *Comm) alert(f *groupFailure) {
	notice := PeerError{Member: c.members[c.rank], Fault: f.fault}
	if f.cause != errByChoice { //nolint:errorlint // as in fail
		notice.Reason = f.cause.Error()
	}
	if peer, ok := f.cause.(*PeerError); ok { //nolint:errorlint // as in fail
		notice = *peer // The first cause is passed on.
	}
	if c.link != nil {
		c.announce(notice)
	}
	if c.features.Alert != nil {
		c.features.Alert(notice)
	}
}

func (c *Comm) announce(notice PeerError) {
	ctx := context.Background() // Across machines the link must see it through, and it bounds its own wait.
	if c.features.OneMachine {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, noticeWait)
		defer cancel()
	}
	c.link.Announce(ctx, c.id, c.Members(), notice)
}

package comm

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/internal/flightfile"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	// lastLook bounds a look at unfinished work: a driver that is blocked by the
	// very hang in question must not hold up the verdict, or the revoke.
	lastLook = 100 * time.Millisecond
	// noticeWait bounds the writing of a dump, and then the telling of the peers.
	noticeWait = time.Second

	slowestTick = 50 * time.Millisecond
	// longestGap is the most time that counts between two checks. In any more, the
	// process was stopped, and so perhaps were the peers that its work waits for.
	longestGap = slowestTick + lastLook
)

// failure is why a group is out of use. From the moment that a group has one, no more of its work succeeds.
type failure struct {
	cause error
	fault bool          // it is more than a rank that left with nothing unfinished
	ready chan struct{} // closed once the dump has been written, and the rest is set

	aborts bool
	err    error // for the user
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
	if cause == nil || c.failure.Load() != nil {
		return
	}
	// A cause that merely wraps one of these tells of the end of some other group.
	peer, _ := cause.(*PeerError)    //nolint:errorlint // see above
	byChoice := cause == errByChoice //nolint:errorlint // see above
	orderly := byChoice || peer != nil && !peer.Fault && !peer.Died
	f := &failure{cause: cause, fault: !orderly || c.oldest() != nil, ready: make(chan struct{}), err: cause}
	if !c.failure.CompareAndSwap(nil, f) {
		return
	}
	f.aborts = byChoice || c.armed.Load()
	if !byChoice && (f.fault || !f.aborts) {
		c.attachment.Fail(cause)
	}
	close(c.failed)
	if !f.aborts {
		close(f.ready)
		return
	}
	var d *flight.Dump
	if f.fault { // now, since a peer that has told this rank goes on to revoke, and that sets stuck work going
		d = c.lane.dump(c)
	}
	go c.collapse(f, d, byChoice)
}

// errByChoice is the cause that Abort gives.
var errByChoice = fmt.Errorf("%w by the application", ErrAborted)

func (c *Comm) collapse(f *failure, d *flight.Dump, byChoice bool) {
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
	_ = c.attachment.Abort(context.Background()) // the owner's Close or Abort returns the outcome
}

// writeDump returns the file's path, or nothing if it could not be written in time.
func (c *Comm) writeDump(d *flight.Dump) string {
	path, err := flightfile.Save(c.dumpDir, flightfile.Group{ID: c.id, Member: c.members[c.rank], Born: c.born}, d, noticeWait)
	if err != nil {
		c.alloc.Logger().Error("cannot write a dump, or remove old ones", "communicator", c.name, "error", err)
	}
	return path
}

// explain returns the group's failure if it has one, and otherwise err, with the group's name.
// It must be called with no lock held.
func (c *Comm) explain(err error) error {
	if f := c.failure.Load(); f != nil {
		<-f.ready
		err = f.err
	}
	return c.named(err)
}

// notice takes up a failure that the engine or the hooks have met in the background.
func (c *Comm) notice() {
	if c.failure.Load() == nil && !poll.IsClosed(c.Done()) {
		c.fail(c.engine.Err())
		c.fail(errors.Unwrap(c.attachment.Failure())) // without the name
	}
}

// look polls the unfinished work, for a bounded time.
func (c *Comm) look() {
	if c.oldest() == nil {
		return
	}
	c.mu.Lock()
	if c.looking == nil || poll.IsClosed(c.looking) {
		looked := make(chan struct{})
		c.looking = looked
		go func() { c.reap(); close(looked) }()
	}
	looked := c.looking
	c.mu.Unlock()
	select {
	case <-looked:
	case <-time.After(lastLook):
	}
}

// watch is the watchdog. It runs until the group has ended and given back what it holds.
func (c *Comm) watch() {
	tick := min(max(c.timeout/32, time.Millisecond), slowestTick)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	p := progress{checked: time.Now(), waitingSince: time.Now()}
	for {
		select {
		case <-ticker.C:
		case <-c.Done():
			for !c.release() {
				<-ticker.C
			}
			return
		}
		c.look()
		if c.notice(); c.watched {
			c.fail(p.check(c))
			next := tick
			if p.oldest != nil && c.failure.Load() == nil { // wake on time
				next = min(tick, max(c.timeout-time.Since(p.since), time.Millisecond))
			}
			ticker.Reset(next)
		}
	}
}

// progress is the watchdog's memory. Work has the whole timeout from when it is
// the group's oldest, and from when any that it waits for on the device last
// ended. So a long queue that keeps moving does not time out.
type progress struct {
	checked time.Time
	oldest  *Work
	since   time.Time // when its timeout began
	ended   uint64    // the lane's count

	listed       uint64
	waitingSince time.Time // when callers were first seen waiting, with nothing listed since
}

func (p *progress) check(c *Comm) error {
	now, before := time.Now(), p.checked
	p.checked = now
	if lost := now.Sub(before) - longestGap; lost > 0 {
		before, p.since, p.waitingSince = before.Add(lost), p.since.Add(lost), p.waitingSince.Add(lost)
	}
	ended := c.lane.ended.Load()
	if w := c.oldest(); w != p.oldest {
		if p.oldest, p.since = w, now; w != nil && w.issued().After(before) {
			p.since = w.issued()
		}
	} else if w != nil && w.ordered && ended != p.ended { // later work cannot end before it
		p.since = now
	}
	p.ended = ended
	if listed := c.listed.Load(); listed != p.listed || c.waiting.Load() == 0 || p.oldest != nil {
		p.listed, p.waitingSince = listed, now
	}
	switch {
	case p.oldest != nil && now.Sub(p.since) >= c.timeout:
		c.lane.mu.Lock()
		defer c.lane.mu.Unlock()
		return &TimeoutError{p.oldest.kind, p.oldest.number, c.timeout}
	case now.Sub(p.waitingSince) >= c.timeout:
		return &TimeoutError{Timeout: c.timeout}
	}
	return nil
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
func (c *Comm) alert(f *failure) {
	notice := PeerError{Member: c.members[c.rank], Fault: f.fault}
	if f.cause != errByChoice { //nolint:errorlint // as in fail
		notice.Reason = f.cause.Error()
	}
	if peer, ok := f.cause.(*PeerError); ok { //nolint:errorlint // as in fail
		notice = *peer // pass on the first cause
	}
	if c.link != nil {
		ctx, cancel := context.WithTimeout(context.Background(), noticeWait)
		defer cancel()
		c.link.Announce(ctx, c.id, c.Members(), notice)
	}
	if alerter, ok := c.engine.(Alerter); ok {
		alerter.Alert(notice)
	}
}

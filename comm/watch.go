package comm

import (
	"time"

	"github.com/segalloc/segalloc/comm/internal/watchdog"
	"github.com/segalloc/segalloc/internal/oplog"
	"github.com/segalloc/segalloc/internal/poll"
)

// pollTimeout bounds a poll of unfinished work: a driver that is blocked by the
// very hang in question must not hold up the watchdog's verdict, or the revoke.
const pollTimeout = watchdog.LongestSample

// watch drives the watchdog. It runs until the group has ended and given back what it holds.
func (c *Comm) watch() {
	dog := watchdog.New(c.timeout, time.Now())
	ticker := time.NewTicker(dog.Interval(time.Now()))
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-c.Done():
			for !c.release() {
				<-ticker.C
			}
			return
		}
		c.reapBriefly()
		c.pollFailure()
		if c.watched {
			c.fail(c.checkProgress(dog))
			ticker.Reset(dog.Interval(time.Now()))
		}
	}
}

// checkProgress returns an error if the group has timed out.
func (c *Comm) checkProgress(dog *watchdog.Watchdog) error {
	s := watchdog.Sample{DeviceEnded: c.order.Ended(), Listed: c.listed.Load(), Waiting: c.waiting.Load() > 0}
	w := c.oldest()
	if w != nil {
		s.Oldest, s.Issued, s.Ordered = w.serial, w.status.Issued, w.ordered
	}
	switch dog.Check(s, time.Now()) {
	case watchdog.OldestWork:
		kind, number := w.firstOperation()
		return &TimeoutError{Kind: kind, Sequence: number, Timeout: c.timeout, Launching: kind != 0 && w.status.Stage() == oplog.Launching}
	case watchdog.WaitingCaller:
		return &TimeoutError{Timeout: c.timeout}
	default:
		return nil
	}
}

// reapBriefly polls the unfinished work, for a bounded time.
func (b *backlog) reapBriefly() {
	if b.oldest() == nil {
		return
	}
	b.mu.Lock()
	if b.reaping == nil || poll.IsClosed(b.reaping) {
		reaped := make(chan struct{})
		b.reaping = reaped
		go func() {
			b.reap()
			close(reaped)
		}()
	}
	reaped := b.reaping
	b.mu.Unlock()
	select {
	case <-reaped:
	case <-time.After(pollTimeout):
	}
}

package comm

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// reapAfter is how much work may be listed before a launch looks for events to reuse.
const reapAfter = 64

// backlog is a group's unfinished work, and the events that it lends to work.
type backlog struct {
	// finishedUpTo is the last place that is known to have finished well.
	// All before it have too, so one question to the device answers for many.
	finishedUpTo atomic.Uint64
	listed       atomic.Uint64 // work there has been

	mu           sync.Mutex
	unfinished   []*Work // oldest first
	spare        []device.Event
	reaping      chan struct{} // closed when the last reapBriefly has ended
	eventsClosed bool          // events that come back are to be destroyed
}

func (b *backlog) list(w *Work) {
	b.mu.Lock()
	defer b.mu.Unlock()
	w.serial = b.listed.Add(1)
	b.unfinished = append(b.unfinished, w)
}

// precede tells the allocator that s has waited for w, and so for the group's launches before it.
func (b *backlog) precede(w *Work, s *alloc.Stream) {
	if !friend.Of(w.hold).Precede(s) || w.place == 0 {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.unfinished) == 0 || w.serial < b.unfinished[0].serial {
		return
	}
	for _, earlier := range slices.Backward(b.unfinished[:w.serial-b.unfinished[0].serial]) {
		if earlier.place != 0 && !friend.Of(earlier.hold).Precede(s) {
			return
		}
	}
}

// oldest drops the work at the front that is over, and returns the next, or nil.
func (b *backlog) oldest() *Work {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.unfinished) > 0 && b.unfinished[0].over() {
		b.unfinished[0], b.unfinished = nil, b.unfinished[1:]
	}
	if len(b.unfinished) == 0 {
		return nil
	}
	return b.unfinished[0]
}

// reap polls the work, and reports whether all is over.
func (b *backlog) reap() bool {
	b.mu.Lock()
	works := slices.Clone(b.unfinished)
	b.mu.Unlock()
	// The group's launches end in order, so a binary search finds how far it has got.
	inOrder := slices.DeleteFunc(slices.Clone(works), func(w *Work) bool { return w.place == 0 })
	ended, _ := slices.BinarySearchFunc(inOrder, 0, func(w *Work, _ int) int {
		if over, _ := w.poll(); over {
			return -1
		}
		return 1
	})
	for _, w := range works {
		if ended == len(inOrder) || w.place < inOrder[ended].place {
			_, _ = w.poll()
		}
	}
	return b.oldest() == nil
}

// overtaken reports whether the oldest work is known to have finished, because later work has.
func (b *backlog) overtaken() bool {
	w := b.oldest()
	return w != nil && w.place != 0 && w.place <= b.finishedUpTo.Load()
}

// takeEvent prefers one that finished work gives back to a new one.
func (c *Comm) takeEvent() (device.Event, error) {
	e, listed := c.spareEvent()
	if e == nil && (listed >= reapAfter && listed%reapAfter == 0 || c.overtaken()) {
		c.reap()
		e, _ = c.spareEvent()
	}
	switch {
	case e != nil:
		return e, nil
	case c.timing:
		return c.timer.NewTimedEvent()
	}
	return c.alloc.Device().NewEvent()
}

// spareEvent returns an event if there is one, and how much work is listed.
func (b *backlog) spareEvent() (e device.Event, listed int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if last := len(b.spare) - 1; last >= 0 {
		e, b.spare = b.spare[last], b.spare[:last]
	}
	return e, len(b.unfinished)
}

func (b *backlog) returnEvents(events ...device.Event) {
	b.mu.Lock()
	b.spare = append(b.spare, events...)
	closed := b.eventsClosed
	b.mu.Unlock()
	if closed {
		_ = b.closeEvents() // the group has ended, so nobody is left to tell
	}
}

func (b *backlog) closeEvents() (err error) {
	b.mu.Lock()
	events := b.spare
	b.spare, b.eventsClosed = nil, true
	b.mu.Unlock()
	for _, e := range events {
		err = errors.Join(err, unlessGone(e.Close()))
	}
	return err
}

// unlessGone drops the error of destroying something on a device that has crashed or been closed.
func unlessGone(err error) error {
	if errors.Is(err, device.ErrFault) || errors.Is(err, device.ErrClosed) {
		return nil
	}
	return err
}

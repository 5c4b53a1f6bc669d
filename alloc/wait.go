package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

var errNoContext = fmt.Errorf("alloc: %w: nil context", ErrInvalid)

// round is how long a longer wait stays on one thing before it looks at the others.
const round = 10 * time.Millisecond

// obstacles collects what keeps memory from being released.
type obstacles struct {
	BusyError
	waiting bool  // some of it may pass with time
	failure error // the first that will not
}

func (o *obstacles) stream(id device.StreamID) {
	o.waiting = true
	if !slices.Contains(o.Streams, id) {
		o.Streams = append(o.Streams, id)
	}
}

func (o *obstacles) holder(name string) {
	o.waiting = true
	if !slices.Contains(o.Holders, name) {
		o.Holders = append(o.Holders, name)
	}
}

func (o *obstacles) fail(err error) {
	if o.failure == nil {
		o.failure = unlessMuted(err)
	}
}

func (o *obstacles) add(more *obstacles) {
	for _, id := range more.Streams {
		o.stream(id)
	}
	for _, name := range more.Holders {
		o.holder(name)
	}
	o.waiting = o.waiting || more.waiting
	o.fail(more.failure)
}

func (o *obstacles) err() error {
	if o.waiting {
		return errors.Join(&BusyError{o.Streams, o.Holders}, o.failure)
	}
	return o.failure
}

// waitOut calls look until it finds nothing to wait for or ctx ends, and adds its last findings to left.
func waitOut(ctx context.Context, left *obstacles, look func(*obstacles)) {
	var now obstacles
	_ = poll.Until(ctx, func() (bool, error) { // what an expired wait leaves is in now
		now = obstacles{}
		look(&now)
		return !now.waiting, nil
	})
	left.add(&now)
}

// usesUpToNow stands for all work enqueued on the streams so far.
func usesUpToNow(streams ...*Stream) (uses []streamUse) {
	for _, s := range streams {
		uses = append(uses, streamUse{s, s.timeline.now()})
	}
	return uses
}

// note polls the stream, and notes it in left if the use has not ended. Unlike
// a release, it does not skip a stream that is being captured.
func (u streamUse) note(left *obstacles) {
	t := &u.stream.timeline
	if err := unlessMuted(t.advance(u.until)); err != nil {
		left.fail(err)
	} else if !t.passed(u.until) {
		left.stream(u.stream.id)
	}
}

// noteRunning is note for work that really runs. A capture that is under way
// has none in the epoch that it began, whenever that was.
func (u streamUse) noteRunning(left *obstacles) {
	if u.until > 0 && u.stream.timeline.skips(u.until) && u.stream.capture.Load() != nil {
		u.until--
	}
	u.note(left)
}

func awaitUses(ctx context.Context, uses []streamUse) error {
	return await(ctx, func(now *obstacles) {
		for _, u := range uses {
			u.noteRunning(now)
		}
	})
}

// awaitBounded is await, with the allocator's timeout if ctx has no deadline.
func (a *Allocator) awaitBounded(ctx context.Context, look func(*obstacles)) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return await(ctx, look)
}

// awaitEnqueues waits for the calls that have checked their blocks by now to reach
// the device, and for the segments that are being mapped for the chosen pools.
func (a *Allocator) awaitEnqueues(ctx context.Context, chosen poolFilter) error {
	underWay := a.allStreams()
	return a.awaitBounded(ctx, func(now *obstacles) {
		a.noteGrowth(chosen, now)
		underWay = slices.DeleteFunc(underWay, func(s *Stream) bool { return s.enqueueing.Load() == 0 })
		for _, s := range underWay {
			now.stream(s.id)
		}
	})
}

// await is waitOut for a caller that only needs to know whether it worked.
func await(ctx context.Context, look func(*obstacles)) error {
	var left obstacles
	waitOut(ctx, &left, look)
	return left.err()
}

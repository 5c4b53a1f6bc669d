package alloc

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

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
		o.failure = err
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

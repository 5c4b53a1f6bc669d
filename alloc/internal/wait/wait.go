// Package wait polls for memory to become free, and keeps track of what it is waiting for.
//
// The allocator cannot block on a stream or a communicator, because either may hang. So each
// wait is a function that looks at its conditions and writes what still blocks them into a
// [Blockers]. [Until] calls that function until nothing blocks or the time is up, and the
// blockers of the last look then explain the failure.
package wait

import (
	"context"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// mostNamed bounds the streams and the holders that are kept by name. An error
// has no use for thousands, and each name is compared with all before it.
const mostNamed = 32

// Blockers is what keeps memory from being reused or released.
type Blockers struct {
	Streams []device.StreamID // These have work that has not finished.
	Holders []string          // These are the holds and watchers that have not let go.
	Waiting bool              // Something blocks that may pass with time, whether or not it has a name.
	Failure error             // This is the first obstacle that will not pass with time.
}

// AddStream records a stream whose work has not finished.
func (b *Blockers) AddStream(id device.StreamID) {
	b.Waiting = true
	b.Streams = appendNew(b.Streams, id)
}

// AddHolder records a hold or a watcher that has not let go.
func (b *Blockers) AddHolder(name string) {
	b.Waiting = true
	b.Holders = appendNew(b.Holders, name)
}

func appendNew[T comparable](list []T, item T) []T {
	if len(list) == mostNamed || slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

// Fail records an error, unless it is nil or there has been one already.
func (b *Blockers) Fail(err error) {
	if b.Failure == nil {
		b.Failure = err
	}
}

// Add records all that another set has.
func (b *Blockers) Add(more Blockers) {
	for _, id := range more.Streams {
		b.AddStream(id)
	}
	for _, name := range more.Holders {
		b.AddHolder(name)
	}
	b.Waiting = b.Waiting || more.Waiting
	b.Fail(more.Failure)
}

// Until calls look until it finds nothing to wait for or ctx ends, and returns what the last call found.
// It calls look at least once, so a context that has ended gives one look and no wait.
func Until(ctx context.Context, look func(*Blockers)) Blockers {
	var found Blockers
	_ = poll.Until(ctx, func() (bool, error) { // The blockers say more than the context's error would.
		found = Blockers{}
		look(&found)
		return !found.Waiting, nil
	})
	return found
}

// Once is a context that has ended, so that a wait under it looks once.
var Once = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// Package poll waits for conditions that can only be asked about, such as a GPU event.
// To wait for a goroutine, use a channel instead.
package poll

import (
	"context"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	spinFor = 200 * time.Microsecond // an idle stream completes an event well within this

	// A GPU that has run out of work stands idle until the waiter notices, and
	// Go's timers take a millisecond. So short waits nap in the kernel instead.
	napFor = 200 * time.Millisecond
	nap    = 30 * time.Microsecond
	pause  = time.Millisecond
)

// Until calls done until it reports true or fails, or until ctx ends.
// It calls done at least once, so a condition that already holds is never missed.
func Until(ctx context.Context, done func() (bool, error)) error {
	var start time.Time
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if start.IsZero() {
			start = time.Now()
		}
		switch waited := time.Since(start); {
		case waited < spinFor:
			runtime.Gosched()
		case waited < napFor:
			timeout := unix.NsecToTimeval(int64(nap))
			_, _ = unix.Select(0, nil, nil, nil, &timeout) // a signal only shortens it
			runtime.Gosched()
		default:
			time.Sleep(pause)
		}
	}
}

// For is Until with a time limit in place of a context.
func For(limit time.Duration, done func() (bool, error)) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return Until(ctx, done)
}

// Bounded gives a timeout to a context that has no deadline.
func Bounded(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// Closed waits until ch is closed or ctx ends. When both have happened, ch wins.
func Closed(ctx context.Context, ch <-chan struct{}) error {
	select {
	case <-ch:
	case <-ctx.Done():
		if !IsClosed(ch) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// IsClosed reports whether ch, on which nothing is ever sent, has been closed.
func IsClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/wait"
)

// briefWait is how long a longer wait stays on one thing before it looks at the others.
// It is enough for a communicator to deregister a few segments.
const briefWait = 10 * time.Millisecond

// errorOf returns a [*BusyError] if a wait was still blocked when it ended, joined with its failure if it had one.
func errorOf(b wait.Blockers) error {
	if b.Waiting {
		return errors.Join(&BusyError{b.Streams, b.Holders}, b.Failure)
	}
	return b.Failure
}

// await is a wait that its caller cannot succeed without. A ctx with no deadline gets the allocator's timeout.
func (a *Allocator) await(ctx context.Context, look func(*wait.Blockers)) error {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return errorOf(wait.Until(ctx, look))
}

var errWaitInCapture = fmt.Errorf("alloc: cannot wait for the device while a stream is %w", ErrCapturing)

// Synchronize waits, up to the timeout, for all work on the device. That includes streams which the allocator does not know, if other libraries can make any.
// The wait would break a capture, so during one that has been announced, the error matches [ErrCapturing].
// Like [Stream.Synchronize], it returns the failure of a collective that a stream has waited for.
func (a *Allocator) Synchronize() error {
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	streams := a.allStreams()
	awaited := make([]fence.AwaitedSoFar, len(streams))
	for i, s := range streams {
		awaited[i] = s.awaited.SoFar()
	}
	if err := a.awaitDevice(ctx); err != nil {
		return err
	}
	for _, work := range awaited {
		if err := work.Outcome(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (a *Allocator) awaitDevice(ctx context.Context) error {
	if err := a.checkOpen(); err != nil {
		return err
	}
	a.lock()
	capturing := a.captures > 0
	a.unlock()
	if capturing {
		return errWaitInCapture
	}
	if a.deviceWaits.Device == nil {
		return a.await(ctx, workOn(a.allStreams()...).poll)
	}
	// Each wait takes a thread, so calls on a device that hangs queue behind the first.
	if err := a.await(ctx, a.deviceWaits.Poll); err != nil {
		return err
	}
	done := a.deviceWaits.Begin()
	if done == nil {
		return errWaitInCapture
	}
	return a.await(ctx, func(found *wait.Blockers) {
		finished, err := done()
		found.Fail(err)
		if !finished && err == nil {
			found.AddHolder("work on the device")
		}
	})
}

// patience returns how long an optional wait may take now, where memory is full to the given
// part. There is none during a capture, which the host must get through quickly.
func (a *Allocator) patience(full float64) time.Duration {
	a.lock()
	defer a.unlock()
	if a.captures > 0 {
		return 0
	}
	return a.backoff.Patience(time.Now(), a.config.Patience, full)
}

// fullness returns the part of the attainable memory that is reserved.
func (a *Allocator) fullness() float64 {
	a.lock()
	defer a.unlock()
	return float64(a.reserved()) / float64(max(a.attainable(), 1))
}

// waitToSaveMemory makes a wait whose failure costs only memory. It reports whether the wait ended in time.
func (a *Allocator) waitToSaveMemory(f func(context.Context) wait.Blockers) bool {
	return a.waitOptionally(a.patience(a.fullness()), f)
}

// waitOptionally calls f with a context that ends after the given time, and backs off if the wait runs out.
func (a *Allocator) waitOptionally(length time.Duration, f func(context.Context) wait.Blockers) bool {
	ctx, cancel := context.WithTimeout(context.Background(), length)
	defer cancel()
	blockers := f(ctx)
	if blockers.Waiting && length > 0 {
		a.lock()
		a.backoff.RanOut(time.Now(), length)
		a.unlock()
		a.config.log.Info("stopped waiting to save memory", "patience", length, "error", errorOf(blockers))
	}
	return !blockers.Waiting
}

// enqueuedWork is the work that had been enqueued on some streams at one moment.
type enqueuedWork map[*Stream]fence.Point

func workOn(streams ...*Stream) enqueuedWork {
	work := enqueuedWork{}
	for _, s := range streams {
		work[s] = s.timeline.Now()
	}
	return work
}

// poll records in found the streams that have not finished the work. What a capture records does not run, so it does not count.
func (work enqueuedWork) poll(found *wait.Blockers) {
	for s, point := range work {
		if s.capture.Load() != nil && point.Unknowable() {
			point = *s.beforeCapture.Load()
		}
		point.Poll(found)
	}
	slices.Sort(found.Streams)
}

// awaitCallsUnderWay waits for the copies and launches that have checked their blocks by now to
// reach the device, and for the segments that are being mapped for the chosen pools to reach their heaps.
func (a *Allocator) awaitCallsUnderWay(ctx context.Context, chosen poolFilter) error {
	firstLater := map[*Stream]wait.Call{}
	for _, s := range a.allStreams() {
		firstLater[s] = s.enqueueing.Next()
	}
	return a.await(ctx, func(found *wait.Blockers) {
		a.reportMapsUnderWay(chosen, found)
		for s, call := range firstLater {
			if s.enqueueing.AnyBefore(call) {
				found.AddStream(s.id)
			}
		}
		slices.Sort(found.Streams)
	})
}

// reportMapsUnderWay records in found whether a segment is being mapped for one of the chosen pools.
func (a *Allocator) reportMapsUnderWay(chosen poolFilter, found *wait.Blockers) {
	a.lock()
	defer a.unlock()
	if slices.ContainsFunc(a.pools, func(p *Pool) bool { return p.mapping > 0 && chosen(p) }) {
		found.Waiting = true
	}
}

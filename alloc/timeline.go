package alloc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// epoch is a stretch of a stream's work. Recording an event ends one.
type epoch uint64

// An event is enqueued like any other work, so recording one blocks while a hung
// stream's queue is full.
const (
	// maxMarks keeps frees from filling that queue: epochs beyond it share a later event.
	maxMarks = 128
	// marksPerBatch is how many events a free retires at a time. A query costs as much as the rest of it.
	marksPerBatch = 8
	// recordWait is how long a goroutine with no work on a stream waits for a record on it.
	recordWait = 100 * time.Millisecond
)

// timeline tracks how far the device has got on a stream. A free only notes the
// current epoch, which costs a load. Whoever needs that epoch to be over has
// one event recorded, and it covers every free before it.
type timeline struct {
	current atomic.Uint64
	done    atomic.Uint64         // epochs below this have finished
	covered atomic.Uint64         // epochs below this have an event
	fault   atomic.Pointer[error] // why the stream died, if it has
	muted   atomic.Int32          // captures that a record would break or join; raised under recording
	stream  device.Stream

	recording sync.Mutex // held round a record, and taken before mu

	mu    sync.Mutex
	marks []mark // in flight, oldest first
	spare []device.Event
}

type mark struct {
	ends  epoch
	event device.Event
}

func (t *timeline) now() epoch { return epoch(t.current.Load()) }

// passed reports whether e is known to be over. It makes no driver call.
func (t *timeline) passed(e epoch) bool { return uint64(e) < t.done.Load() }

// over reports whether the stream will never run anything again.
func (t *timeline) over() bool { return t.done.Load() == math.MaxUint64 }

// advance makes sure that an event covers e, and polls the events in flight.
// It does not hang with the stream. If a capture forbids the event, it returns errMuted.
func (t *timeline) advance(e epoch) error {
	if t.passed(e) {
		return nil
	}
	var err error
	if t.wantsEvent(e) && t.recording.TryLock() {
		recorded := make(chan error, 1)
		go func() { recorded <- t.recordAndUnlock(e) }()
		select {
		case err = <-recorded:
		case <-time.After(recordWait):
		}
	}
	if err = t.poll(err); err == nil && t.skips(e) {
		return errMuted
	}
	return err
}

// covers reports whether an event has been recorded behind e.
func (t *timeline) covers(e epoch) bool { return uint64(e) < t.covered.Load() || t.passed(e) }

// skips reports whether e cannot be known to be over before a capture ends.
func (t *timeline) skips(e epoch) bool {
	return t.muted.Load() > 0 && !t.covers(e)
}

// awaits reports whether e is not over, and is worth waiting for.
func (t *timeline) awaits(e epoch) bool { return !t.passed(e) && !t.skips(e) }

var errMuted = errors.New("the stream is skipped during a capture")

// mute stops records until unmute. The first covers the work so far with an event.
func (t *timeline) mute(ctx context.Context) error {
	if poll.Until(ctx, func() (bool, error) { return t.recording.TryLock(), nil }) != nil {
		return &BusyError{Streams: []device.StreamID{t.stream.ID()}}
	}
	defer t.recording.Unlock()
	if err := t.record(t.now()); err != nil {
		return fmt.Errorf("alloc: stream %#x: %w", t.stream.ID(), err)
	}
	t.muted.Add(1)
	return nil
}

func (t *timeline) unmute() { t.muted.Add(-1) }

// advanceHere has an event cover e, for a caller that uses the stream itself, and so
// need not be shielded from it. It leaves errors for advance to meet again.
func (t *timeline) advanceHere(e epoch) {
	if !t.wantsEvent(e) || !t.recording.TryLock() {
		return
	}
	if err := t.recordAndUnlock(e); err != nil || t.thin() {
		_ = t.poll(err)
	}
}

// thin retires a batch of events with one query, once two batches are in flight. It
// reports whether that query failed, which is for poll to deal with.
func (t *timeline) thin() (failed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.marks) < 2*marksPerBatch {
		return false
	}
	last := t.marks[marksPerBatch-1]
	if done, err := last.event.Done(); !done {
		return err != nil
	}
	t.done.Store(max(t.done.Load(), uint64(last.ends)+1))
	for _, m := range t.marks[:marksPerBatch] {
		t.spare = append(t.spare, m.event)
	}
	t.marks = slices.Delete(t.marks, 0, marksPerBatch)
	return false
}

func (t *timeline) wantsEvent(e epoch) bool {
	if uint64(e) < t.covered.Load() || t.muted.Load() > 0 {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.marks) < maxMarks
}

// recordAndUnlock needs t.recording, and releases it.
func (t *timeline) recordAndUnlock(e epoch) error {
	defer t.recording.Unlock()
	return t.record(e)
}

// record needs t.recording.
func (t *timeline) record(e epoch) (err error) {
	if uint64(e) < t.covered.Load() || t.over() || t.muted.Load() > 0 {
		return nil
	}
	var event device.Event
	t.mu.Lock()
	if last := len(t.spare) - 1; last >= 0 {
		event, t.spare = t.spare[last], t.spare[:last]
	}
	t.mu.Unlock()
	if event == nil {
		if event, err = t.stream.Device().NewEvent(); err != nil {
			return err
		}
	}
	// The epoch ends first: whoever noted it had enqueued their work by then.
	next := t.current.Add(1)
	err = event.Record(t.stream)

	t.mu.Lock()
	defer t.mu.Unlock()
	if err != nil {
		t.spare = append(t.spare, event)
		return err
	}
	t.marks = append(t.marks, mark{epoch(next - 1), event})
	t.covered.Store(next)
	return nil
}

// poll retires the events that have finished. It passes on the error of a record, or its own.
func (t *timeline) poll(err error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for done := true; done && err == nil && len(t.marks) > 0; {
		m := t.marks[0]
		if done, err = m.event.Done(); done {
			t.done.Store(max(t.done.Load(), uint64(m.ends)+1))
		}
		// An event that a capture has swallowed, because it was announced late or not at
		// all, can never be queried. A later one takes its place.
		if done || errors.Is(err, device.ErrInvalid) {
			t.spare, t.marks = append(t.spare, m.event), slices.Delete(t.marks, 0, 1)
			if !done && len(t.marks) == 0 {
				t.covered.Store(t.done.Load())
			}
		}
	}
	if errors.Is(err, device.ErrFault) {
		fault := err
		t.fault.Store(&fault)
		t.done.Store(math.MaxUint64) // a dead stream touches nothing more
		return nil
	}
	if err != nil {
		return fmt.Errorf("stream %#x: %w", t.stream.ID(), err)
	}
	return nil
}

// end declares the stream finished for good, and destroys the events. If that
// fails, it can be called again.
func (t *timeline) end() error {
	t.recording.Lock()
	defer t.recording.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.done.Store(math.MaxUint64)
	for _, m := range t.marks {
		t.spare = append(t.spare, m.event)
	}
	t.marks = nil
	var errs []error
	t.spare = slices.DeleteFunc(t.spare, func(e device.Event) bool {
		err := unlessFault(e.Close())
		errs = append(errs, err)
		return err == nil
	})
	return errors.Join(errs...)
}

func unlessMuted(err error) error {
	if errors.Is(err, errMuted) {
		return nil
	}
	return err
}

// unlessFault drops the error of destroying something on a device that has crashed.
func unlessFault(err error) error {
	if errors.Is(err, device.ErrFault) {
		return nil
	}
	return err
}

package alloc

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// epoch is a stretch of a stream's work. Recording an event ends one.
type epoch uint64

// maxMarks bounds the events in flight on a stream. The driver blocks once a
// hung stream's queue is full; epochs beyond the bound share a later event.
const maxMarks = 128

// timeline tracks how far the device has got on a stream. A free only notes the
// current epoch, which costs a load. Whoever needs that epoch to be over has
// one event recorded, and it covers every free before it.
type timeline struct {
	current atomic.Uint64
	done    atomic.Uint64 // epochs below this have finished

	fault atomic.Pointer[error] // why the stream died, if it has

	mu     sync.Mutex
	stream device.Stream
	marks  []mark // in flight, oldest first
	spare  []device.Event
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
func (t *timeline) advance(e epoch) error {
	if t.passed(e) {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.cover(e)
	if err == nil {
		err = t.poll()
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

// cover needs t.mu.
func (t *timeline) cover(e epoch) error {
	if n := len(t.marks); t.passed(e) || n > 0 && t.marks[n-1].ends >= e || n >= maxMarks {
		return nil
	}
	if len(t.spare) == 0 {
		event, err := t.stream.Device().NewEvent()
		if err != nil {
			return err
		}
		t.spare = append(t.spare, event)
	}
	// The epoch ends first: whoever noted it had enqueued their work by then.
	m := mark{epoch(t.current.Add(1) - 1), t.spare[len(t.spare)-1]}
	if err := m.event.Record(t.stream); err != nil {
		return err
	}
	t.spare, t.marks = t.spare[:len(t.spare)-1], append(t.marks, m)
	return nil
}

// poll needs t.mu.
func (t *timeline) poll() error {
	for len(t.marks) > 0 {
		m := t.marks[0]
		if done, err := m.event.Done(); !done {
			return err
		}
		t.done.Store(max(t.done.Load(), uint64(m.ends)+1))
		t.spare, t.marks = append(t.spare, m.event), slices.Delete(t.marks, 0, 1)
	}
	return nil
}

// end declares the stream finished for good, and destroys the events. If that
// fails, it can be called again.
func (t *timeline) end() error {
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

// Mark is a point in a stream's work. It needs no closing.
type Mark struct {
	timeline *timeline
	epoch    epoch
}

// Mark returns the point behind all work enqueued on s so far.
func (s *Stream) Mark() Mark {
	m := Mark{&s.timeline, s.timeline.now()}
	_ = s.timeline.advance(m.epoch) // Done tries again, and reports it
	return m
}

// Done reports, without waiting, whether the work before m is over. If the
// stream has crashed, it is, and the error matches [device.ErrFault].
func (m Mark) Done() (bool, error) {
	if m.timeline == nil {
		return true, nil
	}
	if err := m.timeline.advance(m.epoch); err != nil || !m.timeline.passed(m.epoch) {
		return false, err
	}
	if fault := m.timeline.fault.Load(); fault != nil {
		return true, *fault
	}
	return true, nil
}

// unlessFault drops the error of destroying something on a device that has crashed.
func unlessFault(err error) error {
	if errors.Is(err, device.ErrFault) {
		return nil
	}
	return err
}

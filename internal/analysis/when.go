package analysis

import (
	"fmt"
	"strconv"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// When is a moment of a recording: one of the named ones, or that of [AtEvent].
type When string

// The named moments.
const (
	AtNow     When = "now"     // when the snapshot was taken
	AtPeak    When = "peak"    // when the most bytes were allocated
	AtFailure When = "failure" // when a request last ran out of memory
)

// AtEvent returns the moment after the first n events of a device's trace. With 0 it is the start of the trace.
func AtEvent(n int) When { return When(strconv.Itoa(n)) }

// ParseWhen reads the name of a moment, or a number of events. It returns false for anything else.
func ParseWhen(text string) (When, bool) {
	w := When(text)
	if n, ok := w.event(); ok {
		return AtEvent(n), true
	}
	return w, w == AtNow || w == AtPeak || w == AtFailure
}

func (w When) event() (int, bool) {
	n, err := strconv.Atoi(string(w))
	return n, err == nil && n >= 0
}

// Phrase returns words for a sentence, such as "now", "at the peak" or "after 12 events".
func Phrase(w When) string {
	if n, ok := w.event(); ok {
		return "after " + textfmt.Count(n, "event")
	}
	if w == AtNow {
		return "now"
	}
	return "at the " + textfmt.Printable(string(w))
}

// describe adds to the phrase the number of events before the moment, where the phrase lacks it.
func (w When) describe(moment int) string {
	if _, numbered := w.event(); numbered || w == AtNow {
		return Phrase(w)
	}
	return fmt.Sprintf("%s (%s)", Phrase(w), Phrase(AtEvent(moment)))
}

func (w When) moment(snap *snapshot.Snapshot, t *timeline.Timeline) (timeline.Moment, error) {
	if _, ok := ParseWhen(string(w)); !ok {
		return 0, fmt.Errorf("%w: no moment %q: choose now, peak or failure, or give a number of events", device.ErrInvalid, w)
	}
	n, numbered := w.event()
	switch {
	case w == AtNow:
		return t.Now(), nil
	case w == AtFailure && len(t.Failures) > 0:
		return timeline.Moment(t.Failures[len(t.Failures)-1]), nil
	case !t.HasTrace() && numbered:
		return 0, errNoTrace(snap, t, "event "+string(w))
	case !t.HasTrace():
		return 0, errNoTrace(snap, t, "the "+string(w))
	case w == AtFailure:
		return 0, fmt.Errorf("%w: no request failed in the trace of device %d; take the snapshot after one has, or look at the peak", ErrLacks, t.Device)
	case w == AtPeak:
		return t.Peak, nil
	case n > int(t.Now()): // Reports give Now as a number too, which is one more than the last event's.
		return 0, fmt.Errorf("%w: the trace of device %d has only %s", ErrLacks, t.Device, textfmt.Count(len(t.Events), "event"))
	}
	return timeline.Moment(n), nil
}

func errNoTrace(snap *snapshot.Snapshot, t *timeline.Timeline, sought string) error {
	return fmt.Errorf("%w: device %d has no trace of allocations in which to find %s; %s", ErrLacks, t.Device, sought, howToRecord(snap, lackTrace))
}

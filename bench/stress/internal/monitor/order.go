package monitor

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// Each stream numbers its work. Work is known to have finished once an event behind it
// has been seen to be done, or its stream has been waited for. Two pieces of work on
// the same bytes, one of which writes, are in order if the first is known to have
// finished, or if the second's stream has waited for it. So early reuse is found
// even where the device happened to be quick enough, or holds no data.
//
// A page is in use through one mapping at a time. So work through another mapping
// must be in order with all work on the page, whichever bytes each reads or writes.
//
// All in this file needs Device.mu unless it says otherwise.

// clock is a point in some streams' work: the number of the last piece before it.
type clock map[*Stream]uint64

// reached notes that the work before c has finished.
func (c clock) reached() {
	for s, n := range c {
		s.finished = max(s.finished, n)
	}
}

// now returns the point behind all that s has enqueued, or has waited for.
func (s *Stream) now() clock {
	maps.DeleteFunc(s.ahead, func(other *Stream, n uint64) bool { return n <= other.finished })
	return maps.Clone(s.ahead)
}

func (s *Stream) follow(c clock) {
	for other, n := range c {
		s.ahead[other] = max(s.ahead[other], n)
	}
}

type span struct {
	start device.Ptr
	size  device.Size
	write bool
}

type access struct {
	span
	stream  *Stream // nil for the CPU
	number  uint64
	by      *Target  // if it is a collective
	through *Mapping // set when it is recorded; an access that spans is recorded once for each mapping
}

func (a access) String() string {
	what := "a read"
	if a.write {
		what = "a write"
	}
	what += fmt.Sprintf(" of %v at %v", a.size, a.start)
	switch {
	case a.stream == nil:
		return what + " by the CPU"
	case a.by != nil:
		return fmt.Sprintf("%s by a collective of %q", what, a.by.name)
	}
	return fmt.Sprintf("%s on stream %d", what, a.stream.serial)
}

// follows reports whether a is ordered after an earlier access that is not known to have finished.
func (a access) follows(earlier access) bool {
	return a.stream != nil && a.stream.ahead[earlier.stream] >= earlier.number
}

// conflicts reports whether the two share a byte that one of them writes.
func (s span) conflicts(other span) bool {
	return (s.write || other.write) && s.start < other.start.Add(other.size) && other.start < s.start.Add(s.size)
}

// running returns the accesses that are not known to have finished.
func (m *memory) running() []access {
	m.accesses = slices.DeleteFunc(m.accesses, func(a access) bool { return a.number <= a.stream.finished })
	return m.accesses
}

// running returns the accesses through m that are not known to have finished.
func (m *Mapping) running() []access {
	return slices.DeleteFunc(slices.Clone(m.memory.running()), func(a access) bool { return a.through != m })
}

var errStopped = errors.New("the monitor has stopped a call that breaks a rule")

// admit checks an access, and records it unless it is the CPU's.
func (d *Device) admit(a access) error {
	under := d.under(a.start, a.size)
	if under == nil || slices.ContainsFunc(under, func(m *Mapping) bool { return m.evicted }) {
		d.found(Violation, "%v is not inside one segment that has memory, or neighbouring pages", a)
		return errStopped
	}
	for _, a.through = range under {
		d.checkOrder(a)
		if a.stream != nil {
			a.through.memory.accesses = append(a.through.memory.accesses, a)
		}
	}
	return nil
}

// checkOrder reports the first earlier access to its memory that a may run beside, and must not.
func (d *Device) checkOrder(a access) {
	for _, earlier := range a.through.memory.running() {
		switch {
		case a.follows(earlier):
		case earlier.through != a.through:
			d.found(Violation, "a page is in use through two mappings: %v, through %v, is not ordered after %v, through %v", a, a.through, earlier, earlier.through)
			return
		case a.conflicts(earlier.span):
			d.found(Violation, "memory is reused early: %v is not ordered after %v, which is not known to have finished", a, earlier)
			return
		}
	}
}

// note checks and records one piece of work that s is about to get. It takes d.mu.
func (s *Stream) note(by *Target, spans ...span) error {
	d := s.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	if s.capture != nil {
		s.capture.spans = append(s.capture.spans, spans...)
		return nil
	}
	s.enqueued++
	s.ahead[s] = s.enqueued
	for _, sp := range spans {
		if sp.size == 0 {
			continue
		}
		if err := d.admit(access{span: sp, stream: s, number: s.enqueued, by: by}); err != nil {
			return err
		}
	}
	return nil
}

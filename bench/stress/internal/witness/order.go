package witness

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
	stream *Stream // nil for the CPU
	number uint64
	by     *Registrar // if it is a collective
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

// races reports whether a may run beside an earlier access that is not known to have finished.
func (a access) races(earlier access) bool {
	return (a.write || earlier.write) && a.start < earlier.start.Add(earlier.size) && earlier.start < a.start.Add(a.size) &&
		(a.stream == nil || a.stream.ahead[earlier.stream] < earlier.number)
}

// running returns the accesses that are not known to have finished.
func (m *Mapping) running() []access {
	m.accesses = slices.DeleteFunc(m.accesses, func(a access) bool { return a.number <= a.stream.finished })
	return m.accesses
}

var errStopped = errors.New("the witness has stopped a call that breaks a rule")

// admit checks an access, and returns its mapping.
func (d *Device) admit(a access) (*Mapping, error) {
	e, ok := d.mappings.Covering(a.start, a.size)
	if !ok || e.Value.evicted {
		d.found(Violation, "%v is not inside one segment that has memory", a)
		return nil, errStopped
	}
	running := e.Value.running()
	if i := slices.IndexFunc(running, a.races); i >= 0 {
		d.found(Violation, "memory is reused early: %v is not ordered after %v, which is not known to have finished", a, running[i])
	}
	return e.Value, nil
}

// note checks and books one piece of work that s is about to get. It takes d.mu.
func (s *Stream) note(by *Registrar, spans ...span) error {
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
		a := access{sp, s, s.enqueued, by}
		m, err := d.admit(a)
		if err != nil {
			return err
		}
		m.accesses = append(m.accesses, a)
	}
	return nil
}

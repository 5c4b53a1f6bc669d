package local

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/extent"
)

// registration is of one segment, or of a span.
type registration struct {
	start, end device.Ptr
	segment    alloc.Segment // It is zero for a span.
	window     int           // This numbers the rank's windows from 1, and is 0 for any other registration.
	ended      atomic.Bool   // Work on a stream reads it.
}

// registrations has one rank's.
type registrations struct {
	byHandle   map[hooks.Handle]*registration
	segments   extent.Map[*registration]
	spans      []*registration
	lastHandle hooks.Handle
	lastWindow int
}

func newRegistrations() registrations {
	return registrations{byHandle: map[hooks.Handle]*registration{}, segments: extent.New[*registration]()}
}

func (t *registrations) add(r *registration) hooks.Handle {
	t.lastHandle++
	t.byHandle[t.lastHandle] = r
	return t.lastHandle
}

func (t *registrations) Register(seg alloc.Segment) (hooks.Handle, error) {
	if old, ok := t.segments.Covering(seg.Addr, 1); ok {
		return 0, fmt.Errorf("%w: %v is still registered there", ErrStale, old.Value.segment)
	}
	r := &registration{start: seg.Addr, end: seg.Addr.Add(seg.Size), segment: seg}
	t.segments.Put(seg.Addr, seg.Size, r)
	return t.add(r), nil
}

func (t *registrations) registerSpan(segments []alloc.Segment) (hooks.Handle, error) {
	r := &registration{start: segments[0].Addr, end: segments[0].Addr}
	for _, seg := range segments {
		if _, err := t.of(seg); err != nil {
			return 0, err
		}
		if seg.Addr != r.end {
			return 0, fmt.Errorf("%w: a span has a gap before %v", alloc.ErrInvalid, seg)
		}
		r.end = seg.Addr.Add(seg.Size)
	}
	if t.spanHolding(r.start, r.end) != nil { // NCCL would return the older one, which could then not be deregistered alone.
		return 0, fmt.Errorf("%w: the span at %v lies inside an older one", alloc.ErrInvalid, r.start)
	}
	t.spans = append(t.spans, r)
	return t.add(r), nil
}

func (t *registrations) registerWindow(_ context.Context, seg alloc.Segment) (bool, error) {
	r, err := t.of(seg)
	if err == nil && r.window == 0 {
		t.lastWindow++
		r.window = t.lastWindow
	}
	return err == nil, err
}

func (t *registrations) Deregister(h hooks.Handle) error {
	r := t.byHandle[h]
	switch {
	case r == nil:
		return ErrUnregistered
	case r.segment.Size == 0:
		t.spans = slices.DeleteFunc(t.spans, func(other *registration) bool { return other == r })
	case t.spanHolding(r.start, r.end) != nil:
		return fmt.Errorf("%w: a span still includes %v", ErrStale, r.segment)
	default:
		t.segments.Delete(r.start)
	}
	delete(t.byHandle, h)
	r.ended.Store(true)
	return nil
}

// of returns a segment's own registration.
func (t *registrations) of(seg alloc.Segment) (*registration, error) {
	switch r, ok := t.segments.Covering(seg.Addr, 1); {
	case !ok:
		return nil, fmt.Errorf("%w: %v", ErrUnregistered, seg)
	case r.Value.segment != seg:
		return nil, fmt.Errorf("%w: %v, not %v", ErrStale, r.Value.segment, seg)
	default:
		return r.Value, nil
	}
}

// spanHolding returns the lowest span that holds the addresses, as NCCL would choose it, or nil.
func (t *registrations) spanHolding(start, end device.Ptr) (lowest *registration) {
	for _, r := range t.spans {
		if r.start <= start && end <= r.end && (lowest == nil || r.start < lowest.start) {
			lowest = r
		}
	}
	return lowest
}

// memoryKind is what the ranks of a collective must agree on about a buffer. It is zero for ordinary registered memory.
type memoryKind struct {
	unregistered bool
	window       int
	offset       device.Size // This is the buffer's place in its window.
}

func (k memoryKind) String() string {
	if k.unregistered {
		return "unregistered memory"
	}
	return fmt.Sprintf("window %d at offset %d", k.window, k.offset)
}

// found is a buffer's registration.
type found struct {
	memoryKind
	registration *registration // It is nil for an empty buffer, and for one that is not registered.
}

// find returns an error unless the buffer is registered as it says.
func (t *registrations) find(b comm.Buffer) (found, error) {
	if b.Size == 0 || !b.Registered {
		return found{memoryKind: memoryKind{unregistered: b.Size > 0}}, nil
	}
	f := found{registration: t.spanHolding(b.Ptr, b.Ptr.Add(b.Size))}
	if b.Segment.Size > 0 {
		own, err := t.of(b.Segment)
		if err != nil {
			return f, err
		}
		if f.registration == nil && own.start <= b.Ptr && b.Ptr.Add(b.Size) <= own.end {
			f.registration = own
		}
		if own.window != 0 {
			f.window, f.offset = own.window, device.Size(b.Ptr-own.start)
		}
	}
	if f.registration == nil {
		return f, fmt.Errorf("%w: %v at %v", ErrUnregistered, b.Size, b.Ptr)
	}
	return f, nil
}

// checkLive returns an error if the registration has ended under the operation. On a GPU, a peer would fault.
func (f found) checkLive() error {
	if r := f.registration; r != nil && r.ended.Load() {
		return fmt.Errorf("%w: the registration at %v has ended under an operation", ErrUnregistered, r.start)
	}
	return nil
}

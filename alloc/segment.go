package alloc

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Segment is one physical allocation on a device.
type Segment struct {
	ID     snapshot.SegmentID
	Device int // the device's ordinal
	Addr   device.Ptr
	Size   device.Size
}

// String formats s as in "segment 3 (0x7f0000000000, 2 MiB)".
func (s Segment) String() string { return fmt.Sprintf("segment %d (%v, %v)", s.ID, s.Addr, s.Size) }

// phase is how far a segment is on its way out.
type phase uint8

const (
	inService  phase = iota
	announcing       // subscribers are being told
	recalling        // watchers still hold it; also where it rests after a failed unmap
	unmapping
	unmapped
)

type segment struct {
	Segment
	heap *heap
	kind kind

	// Guarded by heap.mu.
	first     *node // nil while the segment is not in the heap
	index     int   // in heap.segments
	idleSince epoch // when it last became one free block
	spoilage  int   // blocks that failed work may still write to
	spoiled   bool  // idle, and kept out of the free set because of them

	// Guarded by Allocator.mu.
	phase    phase
	leases   []*Lease
	unmapErr error
}

// idle needs heap.mu.
func (s *segment) idle() bool {
	return s.first != nil && s.first.next == nil && s.first.state == snapshot.Inactive
}

func (s *segment) event(action trace.Action) trace.Event {
	return trace.Event{Action: action, Stream: s.heap.stream.id, Addr: s.Addr, Size: s.Size}
}

// mapSegment maps a segment for h and tells subscribers and watchers. On
// success the caller owes h.incoming a decrement. It takes its own locks.
func (a *Allocator) mapSegment(h *heap, k kind, size device.Size) (*segment, error) {
	if err := a.promise(h, size); err != nil {
		return nil, err
	}
	addr, err := a.dev.Map(size)

	a.mu.Lock()
	a.promised -= size
	if err != nil {
		h.incoming--
		a.mu.Unlock()
		return nil, fmt.Errorf("alloc: mapping %v: %w", size, err)
	}
	// The device can hand an address out again before its last owner has booked the unmap.
	for _, old := range slices.Clone(a.releasing) {
		if old.phase == unmapping && old.Addr < addr.Add(size) && addr < old.Addr.Add(old.Size) {
			a.bookUnmap(old)
		}
	}
	a.lastID++
	seg := &segment{Segment: Segment{a.lastID, a.info.Ordinal, addr, size}, heap: h, kind: k}
	a.segments.Put(addr, size, seg)
	a.books.DeviceAllocs++
	a.books.segments.change(k, 1)
	a.books.reserved.change(k, size)
	a.highWater = max(a.highWater, a.books.reserved.All.Current)
	events := a.events.record(nil, seg.event(trace.SegmentAlloc))
	watches := a.watches
	for _, w := range watches {
		w.offer(seg)
	}
	a.mu.Unlock()

	a.events.publish(events...)
	for _, w := range watches {
		w.watcher.Flush()
	}
	return seg, nil
}

var errCrowded = errors.New("the room under the limit is promised to others")

// promise sets size bytes aside under the limit.
func (a *Allocator) promise(h *heap, size device.Size) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := h.checkOpen(); err != nil {
		return err
	}
	if limit := a.config.limit; limit > 0 {
		switch room := limit - a.books.reserved.All.Current; {
		case size > room:
			return ErrOutOfMemory
		case size > room-a.promised:
			return errCrowded
		}
	}
	a.promised += size
	h.incoming++
	return nil
}

// retire takes a segment out of the cache if it is still idle and its stream is
// done with it, and starts it on its way to being unmapped. It takes its own locks.
func (a *Allocator) retire(seg *segment) bool {
	h := seg.heap
	a.mu.Lock()
	h.mu.Lock()
	ok := seg.idle() && h.stream.timeline.passed(seg.idleSince)
	if ok {
		h.disown(seg)
	}
	h.mu.Unlock()
	if !ok {
		a.mu.Unlock()
		return false
	}
	seg.phase = announcing
	a.segments.Delete(seg.Addr)
	a.releasing = append(a.releasing, seg)
	a.forgetIfEmpty(h.stream)
	events := a.events.record(nil, seg.event(trace.SegmentFree))
	a.mu.Unlock()

	a.events.publish(events...)

	a.mu.Lock()
	seg.phase = recalling
	seg.recall()
	a.unmapAndUnlock(seg)
	return true
}

// unmapAndUnlock unmaps seg if it is retired and nobody holds it. It needs a.mu, and releases it.
func (a *Allocator) unmapAndUnlock(seg *segment) {
	defer a.mu.Unlock()
	if seg.phase != recalling || len(seg.leases) > 0 {
		return
	}
	seg.phase = unmapping
	a.mu.Unlock()
	err := a.dev.Unmap(seg.Addr)
	a.mu.Lock()
	switch {
	case seg.phase == unmapped:
	case err != nil:
		seg.phase, seg.unmapErr = recalling, fmt.Errorf("unmapping %v: %w", seg.Segment, err)
	default:
		a.bookUnmap(seg)
	}
}

// bookUnmap needs a.mu.
func (a *Allocator) bookUnmap(seg *segment) {
	seg.phase = unmapped
	a.releasing = slices.DeleteFunc(a.releasing, func(s *segment) bool { return s == seg })
	a.unmaps++
	a.books.DeviceFrees++
	a.books.segments.change(seg.kind, -1)
	a.books.reserved.change(seg.kind, -seg.Size)
}

package alloc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	Pool   string // the name of its pool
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
	evicted // a paused segment's end: out of service, and still in its heap
)

type segment struct {
	Segment

	slot int // its place on a roster, from 1; guarded as that is

	// Guarded by heap.mu. What hits use comes first.
	shelf     shelf  // of its free blocks, while it is large and busy
	roomy     bool   // mapped for many blocks, of any size
	shared    bool   // a collective has used it
	spoiled   bool   // idle, and kept out of the free set because of its spoilage
	idleSince epoch  // when it last became one free block
	idleAt    uint64 // pool.searches then
	first     *node  // nil while the segment is not in the heap
	index     int    // in heap.segments
	spoilage  int    // blocks that failed work may still write to

	pool  *Pool
	kind  kind
	stack *trace.Stack // of the request that it was made for
	heap  *heap        // changed only while the segment is idle, under every lock

	// Guarded by Allocator.mu.
	phase    phase
	backed   bool // it has memory, and counts as reserved
	pausing  bool // it is to keep its addresses and its blocks
	leases   []*Lease
	keepers  []keeper
	unmapErr error
}

// idle needs heap.mu.
func (s *segment) idle() bool {
	return s.first != nil && s.first.next == nil && s.first.state == snapshot.Inactive
}

func (s *segment) event(action trace.Action) *trace.Event {
	e := &trace.Event{Action: action, Stream: s.heap.stream.id, Addr: s.Addr, Size: s.Size, Pool: s.Pool, Recorded: s.pool.recorded}
	if action == trace.SegmentAlloc {
		e.Stack = s.stack
	}
	return e
}

var errCrowded = errors.New("the room under the limit is promised to others")

// mapSegment maps a segment for h and tells subscribers and watchers. On
// success the caller owes h.incoming a decrement. It takes its own locks.
func (a *Allocator) mapSegment(h *heap, k kind, size device.Size, stack *trace.Stack) (*segment, error) {
	a.mu.Lock()
	err := h.checkOpen()
	if err == nil {
		err = h.pool.promise(size)
	}
	if err != nil {
		a.mu.Unlock()
		return nil, err
	}
	h.incoming++
	a.mu.Unlock()

	addr, err := a.dev.Map(size)

	a.mu.Lock()
	h.pool.addPromised(-size)
	if err != nil {
		h.incoming--
		a.mu.Unlock()
		return nil, fmt.Errorf("alloc: mapping %v: %w", size, err)
	}
	// The device can hand an address out again before its last owner has booked the unmap.
	for _, old := range a.unmapping {
		if old.phase == unmapping && old.Addr < addr.Add(size) && addr < old.Addr.Add(old.Size) {
			a.bookUnmap(old)
		}
	}
	a.lastID++
	seg := &segment{Segment: Segment{a.lastID, a.info.Ordinal, addr, size, h.pool.name}, pool: h.pool, heap: h, kind: k, stack: stack}
	a.segments.Put(addr, size, seg)
	seg.setBacked(true)
	a.announceAndUnlock(seg)
	return seg, nil
}

// announceAndUnlock puts segments in service, and tells subscribers and watchers. It needs a.mu, and releases it.
func (a *Allocator) announceAndUnlock(segments ...*segment) {
	var events []trace.Event
	watches := a.watches
	for _, seg := range segments {
		seg.phase, seg.pausing, seg.unmapErr = inService, false, nil
		events = a.events.announce(events, seg.event(trace.SegmentAlloc))
		for _, w := range watches {
			w.offer(seg, false)
		}
	}
	a.mu.Unlock()

	a.events.publish(events...)
	for _, w := range watches {
		w.watcher.Flush()
	}
	for _, seg := range segments {
		a.logSegment("segment mapped", seg)
	}
}

func (a *Allocator) logSegment(message string, seg *segment) {
	a.config.log.LogAttrs(context.Background(), slog.LevelDebug, message,
		slog.Uint64("id", uint64(seg.ID)), slog.String("pool", seg.Pool), slog.Int64("bytes", int64(seg.Size)))
}

// retire takes a segment out of the cache if it is still idle and its stream is
// done with it, and starts it on its way to being unmapped. It needs a.mu, and then releases it for a while.
func (a *Allocator) retire(seg *segment) bool {
	h := seg.heap
	h.mu.Lock()
	ok := seg.idle() && !seg.pool.anchored() && !seg.pausing && h.stream.timeline.passed(seg.idleSince)
	if ok {
		a.unlist(seg)
	}
	last := len(h.segments) == 0
	h.mu.Unlock()
	if !ok {
		return false
	}
	if last && (h.stream.finished || h.pool.closed) {
		a.forgetEmpty()
	}
	a.withdrawAndUnlock(seg)
	a.mu.Lock()
	return true
}

// unlist moves an idle segment from the cache to a.releasing. It needs a.mu and the heap's lock.
func (a *Allocator) unlist(seg *segment) {
	seg.heap.disown(seg)
	a.segments.Delete(seg.Addr)
	a.releasing.add(seg)
}

// withdrawAndUnlock tells subscribers and watchers that seg is going, and takes
// its memory away if none holds it. It needs a.mu, and releases it.
func (a *Allocator) withdrawAndUnlock(seg *segment) {
	seg.phase = announcing
	events := a.events.announce(nil, seg.event(trace.SegmentFree))
	a.mu.Unlock()

	a.events.publish(events...)
	a.logSegment("segment released", seg)

	a.mu.Lock()
	seg.phase = recalling
	seg.recall()
	a.unmapAndUnlock(seg)
}

// unmappable reports whether s has been withdrawn and nobody holds it. It needs a.mu.
func (s *segment) unmappable() bool { return s.phase == recalling && len(s.leases) == 0 }

// unmapAndUnlock takes seg's memory away if it is unmappable. It needs a.mu, and releases it.
func (a *Allocator) unmapAndUnlock(seg *segment) {
	defer a.mu.Unlock()
	if !seg.unmappable() {
		return
	}
	seg.phase = unmapping
	pager, pages := a.dev.(device.Pager)
	unmap, keepAddresses := a.dev.Unmap, pages && (seg.pausing || seg.kept())
	if keepAddresses {
		unmap = pager.Evict
	}
	if !seg.pausing {
		a.unmapping = append(a.unmapping, seg)
	}
	a.mu.Unlock()
	err := unmap(seg.Addr)
	a.mu.Lock()
	a.unmapping = slices.DeleteFunc(a.unmapping, func(other *segment) bool { return other == seg })
	switch {
	case seg.phase == unmapped:
	case err != nil:
		seg.phase, seg.unmapErr = recalling, fmt.Errorf("unmapping %v: %w", seg.Segment, err)
	case seg.pausing:
		seg.phase, seg.unmapErr = evicted, nil
		seg.setBacked(false)
	default:
		if a.bookUnmap(seg); keepAddresses {
			a.vacated.add(seg)
		}
	}
}

// bookUnmap needs a.mu.
func (a *Allocator) bookUnmap(seg *segment) {
	seg.phase = unmapped
	a.releasing.remove(seg)
	seg.setBacked(false)
}

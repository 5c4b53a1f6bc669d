package alloc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/arena"
	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/lifecycle"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Segment is one physical allocation at one address. A page that is mapped at several addresses is a segment at each.
type Segment struct {
	ID     snapshot.SegmentID
	Device int // the device's ordinal
	Addr   device.Ptr
	Size   device.Size
	Pool   string // the name of its pool
}

// String formats s as in "segment 3 (0x7f0000000000, 2 MiB)".
func (s Segment) String() string { return fmt.Sprintf("segment %d (%v, %v)", s.ID, s.Addr, s.Size) }

type segment struct {
	// The lock of the segment's heap guards these fields. They come first, because hits use them.
	blocks        arena.Segment[blockData, *segment]
	sizePool      sizes.Pool // It never changes.
	changed       bool       // The segment is in its heap's changes.
	taintedBlocks int        // This many blocks stay pending because failed work has used them.
	idleSince     fence.Point
	idleSearches  uint64 // This is the pool's count of searches at idleSince.
	nextChanged   *segment

	// These fields never change.
	Segment
	pool  *Pool
	stack *trace.Stack // This is the stack of the request that the segment was mapped for.
	// addressesFromRange says that a range has reserved the addresses. A whole segment that Resize has made a page of still has its own.
	addressesFromRange bool

	heap *heap // It changes under the allocator's lock and the locks of both heaps.
	// mapping is nil in a whole segment. A page's segment has no blocks of its own: they are in its heap's
	// range. It changes only when Resize makes a page of a whole segment, under the allocator's lock and the heap's.
	mapping *mapping

	// The allocator's lock guards these fields.
	state   lifecycle.State
	backed  bool // The segment has memory, and counts as reserved.
	listing listing
	freedAt *trace.Stack // This is the stack of the call that last withdrew the segment.
	graphs  []graphUse   // These use a registration that includes the segment, although they may have no block in it.
}

// isIdle reports whether the segment is in its heap and has no block in use. The caller holds the heap's lock.
func (s *segment) isIdle() bool {
	if s.mapping != nil {
		return s.mapping.Idle()
	}
	return s.blocks.First() != nil && s.blocks.InUse() == 0
}

// lastUse returns the point after which the stream of an idle segment has finished with it. The caller holds the heap's lock.
func (s *segment) lastUse() fence.Point {
	if s.mapping != nil {
		return s.mapping.Since()
	}
	return s.idleSince
}

// isAlias reports whether the segment is a mapping of a page that counts at another of its addresses.
func (s *segment) isAlias() bool { return s.mapping != nil && !s.mapping.Current() }

// reservedBytes returns what a segment that is new or retired adds to the reserved bytes.
func (s *segment) reservedBytes() device.Size {
	if !s.backed || s.isAlias() {
		return 0
	}
	return s.Size
}

// segmentTable has every segment that has memory or addresses. The allocator's lock guards it.
type segmentTable struct {
	// These two have the segments that are in a heap, or on their way to one.
	byID      ordered.Set[*segment]
	byAddress extent.Map[*segment]

	releasing      ordered.Set[*segment] // These have been retired, and are not unmapped yet.
	releasingBytes device.Size
	unmapping      []*segment            // These are the retired segments whose unmap has not returned.
	addressOnly    ordered.Set[*segment] // These only keep their addresses from being used again.
	unmaps         uint64                // This counts the segments that have ever lost their memory.

	ranges       int          // This many ranges of addresses are reserved.
	unusedRanges []device.Ptr // These belong to no heap, and are to be given back.
}

func newSegmentTable() segmentTable { return segmentTable{byAddress: extent.New[*segment]()} }

func (s *segment) event(action trace.Action) *trace.Event {
	e := &trace.Event{Action: action, Stream: s.heap.stream.id, Addr: s.Addr, Size: s.Size, Pool: s.Pool, Recorded: s.pool.recorded}
	if action == trace.SegmentAlloc || action == trace.SegmentMap {
		e.Stack = s.stack
	} else {
		e.Stack = s.freedAt
	}
	return e
}

// setBacked records that the segment has got its memory, or has lost it, in the statistics and in the history.
func (s *segment) setBacked(backed bool) {
	a := s.pool.alloc
	a.mu.AssertHeld()
	if s.backed == backed {
		return
	}
	s.backed = backed
	sign, action, pageAction := int64(1), trace.SegmentAlloc, trace.SegmentMap
	if !backed {
		sign, action, pageAction = -1, trace.SegmentFree, trace.SegmentUnmap
	}
	for _, c := range s.pool.accounts() {
		c.counters.DeviceAllocs += max(sign, 0)
		c.counters.DeviceFrees += max(-sign, 0)
		c.segmentCount.Change(s.sizePool, sign)
	}
	if s.isAlias() {
		return
	}
	for _, c := range s.pool.accounts() {
		c.reservedBytes.Change(s.sizePool, sign*int64(s.Size))
	}
	if !backed {
		a.segments.unmaps++
	}
	if s.mapping != nil {
		action = pageAction
	}
	a.events.Keep(s.event(action))
}

// mapSegment maps a segment for the stream's heap, and puts it in service. After
// it has succeeded, the caller publishes the notice and calls h.receive, come what may.
func (h *heap) mapSegment(s *Stream, sizePool sizes.Pool, size device.Size, stack *trace.Stack) (*segment, notice, error) {
	a, p := h.alloc, h.pool
	a.lock()
	err := p.checkServes(s)
	if err == nil {
		err = p.promise(size)
	}
	if err != nil {
		a.unlock()
		return nil, notice{}, err
	}
	h.addIncoming(1)
	a.unlock()

	lockrank.AssertNoneHeld()
	addr, err := p.mapMemory(size)

	a.lock()
	defer a.unlock()
	p.addPromised(-size)
	if err != nil {
		h.lock()
		defer h.unlock()
		h.addIncoming(-1)
		h.dropIfDone()
		return nil, notice{}, fmt.Errorf("alloc: mapping %v: %w", size, err)
	}
	seg := h.newSegment(addr, size, sizePool, stack)
	return seg, a.admitSegment(seg), nil
}

func (h *heap) newSegment(addr device.Ptr, size device.Size, sizePool sizes.Pool, stack *trace.Stack) *segment {
	a := h.alloc
	a.mu.AssertHeld()
	a.serials.segment++
	return &segment{
		Segment:  Segment{snapshot.SegmentID(a.serials.segment), a.info.Ordinal, addr, size, h.pool.name},
		sizePool: sizePool, pool: h.pool, stack: stack, heap: h,
	}
}

// admitSegment enters a segment that the driver has just mapped, and puts it in service. The caller holds the allocator's lock alone.
func (a *Allocator) admitSegment(seg *segment) notice {
	// The device can hand out an address again before the unmap that freed it has returned.
	for _, old := range a.segments.unmapping {
		if old.Addr < seg.Addr.Add(seg.Size) && seg.Addr < old.Addr.Add(old.Size) && old.state.ConfirmUnmapped() {
			a.recordUnmap(old)
		}
	}
	a.segments.byID.Put(uint64(seg.ID), seg)
	a.segments.byAddress.Put(seg.Addr, seg.Size, seg)
	seg.setBacked(true)
	return a.serve(seg)
}

func (h *heap) addIncoming(n int) {
	h.alloc.mu.AssertHeld()
	h.incoming += n
	h.pool.mapping += n
}

// receive adds a segment from mapSegment to the heap, as one free block. It does that even if the heap has
// closed meanwhile, and the segment is then released like any idle one. The caller holds the allocator's lock and the heap's.
func (h *heap) receive(seg *segment) {
	h.addIncoming(-1)
	h.rangeBackoff = max(h.rangeBackoff-1, 0)
	seg.blocks.Data = seg
	h.arena.Add(&seg.blocks, uint64(seg.ID), seg.Addr, seg.Size, seg.sizePool)
	h.attach(seg)
}

// notice is what subscribers, watchers and the log must be told of segments, once no lock is held.
type notice struct {
	message  string
	segments []*segment
	events   []*trace.Event
	watches  []*watch // These have been offered the segments.
}

func (a *Allocator) newNotice(action trace.Action, message string, segments ...*segment) notice {
	n := notice{message: message, segments: segments}
	for _, seg := range segments {
		if e := seg.event(action); a.events.Announce(e) {
			n.events = append(n.events, e)
		}
	}
	return n
}

// publish calls the program's code, which may panic.
func (a *Allocator) publish(n notice) {
	lockrank.AssertNoneHeld()
	defer func() {
		for _, w := range n.watches {
			w.holder.Flush()
		}
	}()
	if len(n.events) > 0 {
		a.callbacks.Run(reentry.SegmentEvent, func() { a.publishEvents(n.events...) })
	}
	for _, seg := range n.segments {
		a.config.log.LogAttrs(context.Background(), slog.LevelDebug, n.message,
			slog.Uint64("id", uint64(seg.ID)), slog.String("pool", seg.Pool), slog.Int64("bytes", int64(seg.Size)))
	}
}

// serve puts segments in service, and offers them to the watchers.
func (a *Allocator) serve(segments ...*segment) notice {
	a.mu.AssertHeld()
	n := a.newNotice(trace.SegmentAlloc, "segment mapped", segments...)
	n.watches = a.watches
	for _, seg := range segments {
		seg.state.Serve()
		for _, w := range a.watches {
			if w.takes(seg.pool) {
				w.offer(seg, false)
			}
		}
	}
	return n
}

// retire takes an idle segment, or a spare mapping, out of its heap for good. The caller holds the allocator's lock and the heap's.
func (a *Allocator) retire(seg *segment) {
	h := seg.heap
	h.detach(seg)
	if seg.mapping != nil {
		seg.mapping.Leave()
	} else {
		h.arena.Remove(&seg.blocks)
	}
	h.dropIfDone()
	a.segments.byID.Delete(uint64(seg.ID))
	a.segments.byAddress.Delete(seg.Addr)
	a.segments.releasing.Put(uint64(seg.ID), seg)
	a.segments.releasingBytes += seg.reservedBytes()
}

// withdrawAll withdraws each of the segments, even if a subscriber panics at one.
func (a *Allocator) withdrawAll(segments []*segment) {
	if len(segments) > 0 {
		defer a.withdrawAll(segments[1:])
		a.withdraw(segments[0])
	}
}

// withdraw takes a segment out of service, unless it is out already. It tells the
// subscribers, recalls the leases, and unmaps the segment at once if nobody holds it.
func (a *Allocator) withdraw(seg *segment) {
	stack := a.captureStack()
	a.lock()
	if !seg.state.Withdraw() {
		a.unlock()
		return
	}
	seg.freedAt = stack
	n := a.newNotice(trace.SegmentFree, "segment released", seg)
	a.unlock()
	defer func() { // A subscriber that panics must not leave the segment halfway out.
		a.lock()
		seg.state.Recall()
		a.unlock()
		a.unmap(seg)
	}()
	a.publish(n)
}

// unmap takes a segment's memory away, if the segment has been recalled and nobody holds it.
func (a *Allocator) unmap(seg *segment) {
	pager, canKeepAddresses := seg.pool.pager()
	a.lock()
	// Addresses in a range stay reserved in any case, and the range is kept for as long as a watcher remembers them.
	call := seg.state.BeginUnmap(canKeepAddresses && !a.closed.Load() && !seg.addressesFromRange)
	if call == lifecycle.WithAddresses {
		a.segments.unmapping = append(a.segments.unmapping, seg)
	}
	a.unlock()

	lockrank.AssertNoneHeld()
	var err error
	switch call {
	case lifecycle.NotYet:
		return
	case lifecycle.WithAddresses:
		err = seg.pool.source.Unmap(seg.Addr)
	case lifecycle.KeepAddresses:
		err = pager.Evict(seg.Addr)
	}
	if err != nil {
		err = fmt.Errorf("unmapping %v: %w", seg.Segment, err)
	}

	a.lock()
	a.segments.unmapping = slices.DeleteFunc(a.segments.unmapping, func(other *segment) bool { return other == seg })
	if seg.state.EndUnmap(call, err) {
		a.recordUnmap(seg)
	}
	a.unlock()
	if seg.mapping != nil {
		_ = a.freeRanges() // EmptyCache and Close try again what fails here, and report it.
	}
}

// recordUnmap records that a segment has lost its memory.
func (a *Allocator) recordUnmap(seg *segment) {
	forGood := !seg.state.Pausing()
	if forGood {
		a.segments.releasing.Delete(uint64(seg.ID))
		a.segments.releasingBytes -= seg.reservedBytes()
	}
	if seg.state.AddressOnly() {
		a.segments.addressOnly.Put(uint64(seg.ID), seg)
	}
	seg.setBacked(false)
	if h := seg.heap; forGood && seg.mapping != nil {
		h.lock()
		defer h.unlock()
		seg.mapping.Remove()
		h.dropIfDone()
	}
}

// freeAddresses gives back the addresses that have no memory, and that no watcher remembers any more.
func (a *Allocator) freeAddresses() error {
	var due []*segment
	a.lock()
	for seg := range a.segments.addressOnly.All() {
		if seg.state.BeginFreeingAddresses(!a.closed.Load()) {
			due = append(due, seg)
		}
	}
	for _, p := range slices.Clone(a.pools) {
		for _, h := range slices.Clone(p.pagedHeaps) {
			h.lock()
			h.dropIfDone()
			h.unlock()
		}
	}
	a.unlock()
	errs := []error{a.freeRanges()}
	for _, seg := range due {
		err := seg.pool.source.Unmap(seg.Addr)
		a.lock()
		seg.state.EndFreeingAddresses(err)
		if err == nil {
			a.segments.addressOnly.Delete(uint64(seg.ID))
		} else {
			errs = append(errs, fmt.Errorf("freeing the addresses of %v: %w", seg.Segment, err))
		}
		a.unlock()
	}
	return errors.Join(errs...)
}

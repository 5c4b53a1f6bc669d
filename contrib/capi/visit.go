package main

// #include "entry.h"
import "C"

import (
	"runtime"

	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

//export goVisit
func goVisit(a C.segalloc_allocator, visitor *C.segalloc_visitor) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if visitor == nil {
			return errNull("visitor")
		}
		snap := new(snapshot.Snapshot)
		if visitor.event == nil {
			snap.Segments = s.Memory.Segments()
		} else {
			snap = s.Memory.UnresolvedSnapshot()
		}
		for i := range snap.Segments {
			seg := &snap.Segments[i]
			C.visit_segment(visitor, segmentOf(seg, s.PoolNamed(seg.Pool)))
			for j := range seg.Blocks {
				C.visit_block(visitor, blockOf(&seg.Blocks[j]))
			}
		}
		for _, t := range snap.Traces {
			for i := range t.Events {
				C.visit_event(visitor, eventOf(&t.Events[i]))
			}
		}
		runtime.KeepAlive(snap) // A stack's handle is released once nothing points to the stack.
		return nil
	})
}

//export goSubscribe
func goSubscribe(a C.segalloc_allocator, subscriber, argument C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if subscriber == 0 {
			return errNull("subscriber")
		}
		s.Memory.Subscribe(func(e trace.Event) {
			C.run_subscriber(subscriber, argument, eventOf(&e))
			runtime.KeepAlive(e.Stack)
		}, trace.SegmentAlloc, trace.SegmentFree)
		return nil
	})
}

func segmentOf(s *snapshot.Segment, pool session.ID) C.segalloc_segment {
	c := C.segalloc_segment{
		id: C.uint64_t(s.ID), address: C.uintptr_t(s.Addr), stream: C.uintptr_t(s.Stream), stack: C.uintptr_t(s.Stack.Foreign()),
		size: C.size_t(s.Size), pool: C.segalloc_pool{id: C.uint64_t(pool)}, pool_id: poolIDOf(s.PoolID),
	}
	if s.Small {
		c.is_small = 1
	}
	if s.Expandable {
		c.is_pages = 1
	}
	return c
}

func blockOf(b *snapshot.Block) C.segalloc_block {
	return C.segalloc_block{
		address: C.uintptr_t(b.Addr), stack: C.uintptr_t(b.Stack.Foreign()),
		size: C.size_t(b.Size), requested: C.size_t(b.Requested), state: states[b.State],
	}
}

func eventOf(e *trace.Event) C.segalloc_event {
	c := C.segalloc_event{
		action: actions[e.Action], ordinal: C.int(e.Device),
		address: C.uintptr_t(e.Addr), stream: C.uintptr_t(e.Stream), stack: C.uintptr_t(e.Stack.Foreign()),
		size: C.size_t(e.Size), device_free: C.size_t(e.DeviceFree), unix_microseconds: C.int64_t(e.UnixMicro),
	}
	if e.Recorded != nil {
		c.pool_id = poolIDOf(e.Recorded.PoolID)
	}
	return c
}

func poolIDOf(id trace.PoolID) [2]C.uint64_t {
	return [2]C.uint64_t{C.uint64_t(id[0]), C.uint64_t(id[1])}
}

var states = [...]C.segalloc_state{
	snapshot.Inactive: C.SEGALLOC_INACTIVE, snapshot.Allocated: C.SEGALLOC_ALLOCATED, snapshot.PendingFree: C.SEGALLOC_PENDING_FREE,
}

var actions = [...]C.segalloc_action{
	trace.Alloc: C.SEGALLOC_ALLOC, trace.FreeRequested: C.SEGALLOC_FREE_REQUESTED, trace.FreeCompleted: C.SEGALLOC_FREE_COMPLETED,
	trace.SegmentAlloc: C.SEGALLOC_SEGMENT_ALLOC, trace.SegmentFree: C.SEGALLOC_SEGMENT_FREE, trace.OOM: C.SEGALLOC_OOM,
	trace.Snapshot: C.SEGALLOC_SNAPSHOT, trace.SegmentMap: C.SEGALLOC_SEGMENT_MAP, trace.SegmentUnmap: C.SEGALLOC_SEGMENT_UNMAP,
}

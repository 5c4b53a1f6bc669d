package alloc

import (
	"iter"

	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// StackSource records the stacks of another language's runtime that calls the allocator, such as Python's.
// To look up a stack's frames is slow, so that is left until a snapshot needs them. Both methods are called with no lock held, and must not panic.
type StackSource interface {
	// Capture returns the stack of the call that is under way on this goroutine, from [trace.NewForeignStack]. It may return nil.
	Capture() *trace.Stack
	// Resolve returns, for each stack that Capture has returned, one that has its frames. Equal stacks should share one.
	Resolve([]*trace.Stack) []*trace.Stack
}

type foreignStacks struct {
	source    StackSource
	capturing bool
}

// RecordStacks has the allocator record the stacks of a source from now on, in place of any that [WithStacks] records. That sends every
// request down the slow path. Nil ends it, and the stacks recorded so far stay. An allocator's stacks are all resolved by the latest source.
// Only snapshots have their frames: subscribers get them as they were captured, and debug mode's reports go without.
func (a *Allocator) RecordStacks(source StackSource) {
	for _, each := range a.both() {
		_ = each.reconfigure(func() error {
			if source != nil {
				each.foreignStacks.Store(&foreignStacks{source, true})
			} else if old := each.foreignStacks.Load(); old != nil {
				each.foreignStacks.Store(&foreignStacks{old.source, false})
			}
			return nil
		})
	}
}

func (a *Allocator) recordsStacks() bool {
	foreign := a.foreignStacks.Load()
	return a.config.Stacks || foreign != nil && foreign.capturing
}

// captureStack returns nil unless stacks are recorded. The caller holds no lock.
func (a *Allocator) captureStack() *trace.Stack {
	if foreign := a.foreignStacks.Load(); foreign != nil && foreign.capturing {
		if stack := foreign.source.Capture(); stack != nil {
			return stack
		}
	}
	return a.stacks.Capture()
}

// resolveStacks gives each foreign stack of a new snapshot its frames. The caller holds no lock.
func (a *Allocator) resolveStacks(snap *snapshot.Snapshot) *snapshot.Snapshot {
	foreign := a.foreignStacks.Load()
	if foreign == nil {
		return snap
	}
	var distinct []*trace.Stack
	index := map[*trace.Stack]int{}
	for place := range foreignStacksIn(snap) {
		if _, seen := index[*place]; !seen {
			index[*place] = len(distinct)
			distinct = append(distinct, *place)
		}
	}
	if len(distinct) == 0 { // To enter the other runtime may take its global lock.
		return snap
	}
	resolved := foreign.source.Resolve(distinct)
	for place := range foreignStacksIn(snap) {
		*place = resolved[index[*place]]
	}
	return snap
}

// foreignStacksIn yields each field of a snapshot that holds a foreign stack.
func foreignStacksIn(snap *snapshot.Snapshot) iter.Seq[**trace.Stack] {
	return func(yield func(**trace.Stack) bool) {
		more := true
		visit := func(place **trace.Stack) {
			more = more && ((*place).Foreign() == 0 || yield(place))
		}
		for _, segments := range [][]snapshot.Segment{snap.Segments, snap.HostSegments} {
			for i := range segments {
				visit(&segments[i].Stack)
				for j := range segments[i].Blocks {
					visit(&segments[i].Blocks[j].Stack)
				}
			}
		}
		histories := [][]trace.Event{snap.HostEvents}
		for _, t := range snap.Traces {
			histories = append(histories, t.Events)
		}
		for _, events := range histories {
			for i := range events {
				visit(&events[i].Stack)
			}
		}
	}
}

package fence

import (
	"sync/atomic"

	"github.com/segalloc/segalloc/internal/failure"
)

// HoldKind says who ends a hold, and so whether it is worth waiting for.
type HoldKind uint8

// The kinds.
const (
	Work   HoldKind = iota // It ends by itself, as a collective does.
	Graph                  // It lasts until the program closes a graph, so no allocation waits for it.
	Export                 // It lasts until other devices or libraries unmap the block, so no allocation waits for it.
	Check                  // It is debug mode's, which ends it after all the block's other conditions have ended.
)

// lasting reports whether a hold of this kind lasts for as long as the program likes.
func (k HoldKind) lasting() bool { return k == Graph || k == Export }

// outcome is how a hold has ended.
type outcome struct {
	tainted bool
	failure failure.Record // It is nil if nothing more is known of the work that has tainted the blocks.
}

var released, taintedForGood = &outcome{}, &outcome{tainted: true}

func (o *outcome) peers() failure.Peers {
	if o.failure == nil {
		return failure.Unknown
	}
	return o.failure.Peers()
}

// Hold stands for a use of blocks that no timeline shows. It is safe for concurrent use.
type Hold struct {
	// Holder names the hold in errors.
	Holder string
	// Poll, unless it is nil, is called when the allocator wants the blocks back. It may end the hold.
	Poll func()
	Kind HoldKind

	precedes atomic.Pointer[Timeline] // This is the last stream to have waited for the work.
	outcome  atomic.Pointer[outcome]  // It is nil while the hold has not ended.
}

// Release ends the hold after its work has gone well. Only the first Release, Taint or Fail counts.
func (h *Hold) Release() { h.outcome.CompareAndSwap(nil, released) }

// Taint ends the hold after its work has failed. A peer may still write to the blocks, so they must never be reused.
func (h *Hold) Taint() { h.outcome.CompareAndSwap(nil, taintedForGood) }

// Fail is Taint until the failure says that the peers have stopped. Streams that have waited for the work report the failure.
func (h *Hold) Fail(f failure.Record) { h.outcome.CompareAndSwap(nil, &outcome{true, f}) }

// Precede records that a stream has waited for the work, and reports whether that is news.
func (h *Hold) Precede(t *Timeline) bool { return h.precedes.Swap(t) != t }

// Held reports whether the hold has not ended.
func (h *Hold) Held() bool { return h.outcome.Load() == nil }

// taint returns the outcome of a hold that has ended in failure, and otherwise nil.
func (h *Hold) taint() *outcome {
	if o := h.outcome.Load(); o != nil && o.tainted {
		return o
	}
	return nil
}

// Failure returns what was given to Fail, or nil.
func (h *Hold) Failure() failure.Record {
	if o := h.taint(); o != nil {
		return o.failure
	}
	return nil
}

// Ended gives the owner a chance to end the hold, and reports whether it has ended.
func (h *Hold) Ended() bool { return !h.poll() }

// poll is Held, after the owner has had a chance to end the hold.
func (h *Hold) poll() bool {
	if h.Poll != nil && h.Held() {
		h.Poll()
	}
	return h.Held()
}

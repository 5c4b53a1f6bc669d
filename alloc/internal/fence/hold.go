package fence

import "sync/atomic"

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

const (
	held uint32 = iota
	released
	tainted
)

// Hold stands for a use of blocks that no timeline shows. It is safe for concurrent use.
type Hold struct {
	// Holder names the hold in errors.
	Holder string
	// Poll, unless it is nil, is called when the allocator wants the blocks back. It may end the hold.
	Poll func()
	Kind HoldKind

	state atomic.Uint32
}

// Release ends the hold after its work has gone well. Only the first Release or Taint counts.
func (h *Hold) Release() { h.state.CompareAndSwap(held, released) }

// Taint ends the hold after its work has failed. A peer may still write to the blocks, so they must never be reused.
func (h *Hold) Taint() { h.state.CompareAndSwap(held, tainted) }

// Held reports whether the hold has not ended.
func (h *Hold) Held() bool { return h.state.Load() == held }

func (h *Hold) isTainted() bool { return h.state.Load() == tainted }

// poll is Held, after the owner has had a chance to end the hold.
func (h *Hold) poll() bool {
	if h.Poll != nil && h.Held() {
		h.Poll()
	}
	return h.Held()
}

package alloc

import (
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
)

// Hold stands for a use of blocks that is on none of the allocator's streams, such as a collective or
// another library's view. A block under a hold may be freed, but is not reused until the hold has ended.
type Hold struct {
	holdForComm

	hold fence.Hold
}

// NewHold returns a hold for work that ends by itself. Errors call it by the name holder, and an
// allocation that has run out of memory waits for it.
//
// When the allocator wants a block back it calls poll, unless that is nil. The function should see whether the
// work has ended, and if so call Release or Taint. It must not wait or call the allocator, and calls can overlap.
func NewHold(holder string, poll func()) *Hold {
	return newHold(holder, poll, fence.Work)
}

// NewExportHold returns a hold for blocks that other devices or libraries have mapped, for as long as the program
// likes. So no allocation waits for it, and until it has ended, [Allocator.Resize] refuses the blocks and [Pool.Pause] their pool. Close waits for it.
func NewExportHold(holder string) *Hold { return newHold(holder, nil, fence.Export) }

func newHold(holder string, poll func(), kind fence.HoldKind) *Hold {
	h := &Hold{hold: fence.Hold{Holder: holder, Poll: poll, Kind: kind}}
	h.holdForComm = friend.Offer(holdAPI{&h.hold})
	return h
}

// Release ends the hold after its work has gone well. Only the first Release or Taint counts.
func (h *Hold) Release() { h.hold.Release() }

// Taint ends the hold after its work has failed: this device is done with the blocks, but a peer may still write
// to them. Once freed they are never handed out again. Their segment is released when nothing else in it is in use.
func (h *Hold) Taint() { h.hold.Taint() }

// Hold puts a live block under a hold.
func (a *Allocator) Hold(b Block, under *Hold) error {
	if under == nil {
		return fmt.Errorf("alloc: %w: nil hold", ErrInvalid)
	}
	return a.withUsableBlock(b, func(h *heap, b *block) { h.usesOf(b).AddHold(&under.hold) })
}

// checkNotExported returns an error if a block is under an export hold. The caller holds the lock of the block's heap.
func checkNotExported(b *block) error {
	if uses := b.Data.uses; uses != nil {
		if export := uses.HeldBy(fence.Export); export != nil {
			return fmt.Errorf("%w: %q has mapped %v into other devices", ErrBusy, export.Holder, infoOf(b).Segment)
		}
	}
	return nil
}

// holdForComm hides holdAPI from the public API. Package comm reaches it with friend.Of.
type holdForComm = friend.Methods[holdAPI]

type holdAPI struct{ hold *fence.Hold }

// Fail is Taint, except that the blocks come back once the failure says that the peers have stopped.
func (api holdAPI) Fail(f failure.Record) { api.hold.Fail(f) }

// Precede records that s has waited for the hold's work or for later work, and reports whether that is news. The stream's requests may then wait for the work too.
func (api holdAPI) Precede(s *Stream) bool { return api.hold.Precede(s.timeline) }

// AwaitedBy records that s has waited for the hold's work. If that ends in Fail, the stream reports the failure.
func (api holdAPI) AwaitedBy(s *Stream, source *failure.Source, serial uint64) {
	s.awaited.Add(api.hold, source, serial)
}

package alloc

import (
	"context"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// A training step ends with its stream waiting for the gradients' collectives, and with the gradients being freed. While the host
// is ahead of the device, those frees are pending. The next step's blocks would be placed around them, differently in
// each step, so the heap would fragment and never stop remapping. But the stream cannot touch a new block before
// those collectives have ended. So the host can wait for them too, and the device loses none of its overlap.

// awaitedBacklog is the part of a heap's backlog that waits only for work that the heap's stream has waited for. The heap's lock guards it.
type awaitedBacklog struct {
	bytes    device.Size // This may be too high, since it does not fall when a free completes.
	tooLarge bool        // The next request is to wait.
}

func (h *heap) isAwaited(b *block) bool {
	return b.Size() > sizes.LargestSmall && b.Data.uses.EndsBefore(h.stream.timeline)
}

// notePending takes in a free that has become pending.
func (h *heap) notePending(b *block) {
	if h.pool.traits.ReleasesToLowerPeak && !h.alloc.isHost() && h.isAwaited(b) {
		h.awaited.bytes += b.Size()
		h.awaited.tooLarge = h.placer.AwaitedBacklogTooLarge(h.awaited.bytes)
	}
}

// awaitOwnBacklog waits for the awaited backlog, if that is still too large. The newest free is not waited for, so that the device has work left.
func (h *heap) awaitOwnBacklog() {
	h.lock()
	if !h.awaited.tooLarge {
		h.unlock()
		return
	}
	h.awaited = awaitedBacklog{}
	tickets := h.pending.Awaitable(func(b *block) bool {
		if !h.isAwaited(b) {
			return false
		}
		h.awaited.bytes += b.Size()
		return true
	})
	due := len(tickets) > 1 && h.placer.AwaitedBacklogTooLarge(h.awaited.bytes)
	if due {
		h.awaited.bytes = 0
	}
	h.unlock()
	if !due {
		return
	}
	const wholePatience = 1 // Since the wait costs no overlap, it need not be short while memory is plentiful.
	a := h.alloc
	a.waitOptionally(a.patience(wholePatience), func(ctx context.Context) wait.Blockers {
		return wait.Until(ctx, func(found *wait.Blockers) {
			h.reapFinished()
			h.lock()
			defer h.unlock()
			left := h.pending.Awaitable(h.isAwaited)
			found.Waiting = len(left) > 0 && left[0] < tickets[len(tickets)-1]
		})
	})
}

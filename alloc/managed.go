package alloc

import (
	"context"
	"fmt"
	"runtime"

	"github.com/segalloc/segalloc/alloc/internal/garbage"
	"github.com/segalloc/segalloc/alloc/internal/oom"
	"github.com/segalloc/segalloc/alloc/internal/reentry"
)

// Managed is a block that is freed once no copy of the Managed is reachable. It is a small value, and the zero Managed stands for the empty block.
//
// A [Block], its address and its bytes do not keep a Managed reachable. So the block is to be had only through [Allocator.Use], which does.
type Managed struct {
	handle *garbage.Handle[Block]
}

// Manage hands a live block of any pool to Go's garbage collector. Use b itself no more, other than through [Allocator.Use].
// A scope that owns b still counts it, and may free it first.
//
// The collector does not know the block's size, so garbage can pile up. While any managed block is live, a request that
// has no room therefore forces a collection and waits for its frees, up to the timeout, before it releases the cache or fails. So does
// [Pool.Resume]. Until then garbage can fill the device, so set a limit if the device is shared.
// The frees run on a goroutine of the allocator's, where a subscriber's panic is logged.
//
// Manage refuses a slice, a block that is managed already, and a block of a [Lockstep] pool, whose frees must not depend on timing.
func (a *Allocator) Manage(b Block) (Managed, error) {
	err := a.withBlock(b, func(h *heap, _ *block) error {
		switch {
		case b.generation&sliceMark != 0:
			return fmt.Errorf("alloc: %w: %v is a slice; manage the whole block", ErrInvalid, b)
		case h.pool.options.lockstep:
			return fmt.Errorf("alloc: %w: pool %q is in lockstep, so its blocks must be freed explicitly", ErrInvalid, h.pool.name)
		}
		return nil
	})
	if err != nil || b.block == nil {
		return Managed{}, err
	}
	handle := a.garbage.Add(b)
	if handle == nil {
		return Managed{}, fmt.Errorf("alloc: %w: %v is managed already", ErrInvalid, b)
	}
	return Managed{handle}, nil
}

// Use calls f with the managed blocks, in the same order, and keeps them from the garbage collector until f returns.
// First it calls [Allocator.RecordStream] for each, so the work that f enqueues on s may go on using them after that.
// f must not keep a block or its bytes for anything else. A block that f resizes is no longer managed.
func (a *Allocator) Use(s *Stream, f func(blocks []Block) error, managed ...Managed) error {
	defer runtime.KeepAlive(managed)
	if f == nil {
		return fmt.Errorf("alloc: %w: nil function", ErrInvalid)
	}
	if _, err := a.Resolve(s); err != nil {
		return err
	}
	blocks := make([]Block, len(managed))
	for i, m := range managed {
		if m.handle != nil {
			blocks[i] = m.handle.Block
		}
		if err := a.RecordStream(blocks[i], s); err != nil {
			return err
		}
	}
	return f(blocks)
}

// Free frees the block now, as [Allocator.Free] does. The garbage collector then has nothing left to do.
func (m Managed) Free() error {
	if m.handle == nil {
		return nil
	}
	defer m.handle.Forget()
	b := m.handle.Block
	return b.pool().alloc.root.Free(b)
}

// isFreed is for a block that is not empty. Unlike the error of a Free, it makes no garbage.
func (b Block) isFreed() bool {
	h := b.lockHeap()
	defer h.unlock()
	return b.isStale()
}

// freeGarbage has no caller in the program to report to. Debug mode logs its own findings and keeps them
// for Check, and the other errors mean that the block has been freed already, or that Close will free it.
func (a *Allocator) freeGarbage(b Block) {
	defer func() {
		if value := recover(); value != nil {
			a.config.log.Error("a subscriber has panicked at the free of a managed block", "block", b.String(), "panic", value)
		}
	}()
	_ = a.Free(b)
}

// withoutGarbage collects garbage and calls try, which reports whether there is no use in another try. Other
// goroutines may take the room and drop their blocks meanwhile, so it tries again for as long as managed blocks are being freed.
func (a *Allocator) withoutGarbage(ctx context.Context, try func() (final bool)) {
	if a.callbacks.Inside(reentry.Subscriber) { // Each free of garbage would call the subscriber again, and that would collect in turn.
		try()
		return
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	a.garbage.Collect(ctx)
	for range oom.MostRaces {
		freed := a.garbage.Freed()
		if try() || ctx.Err() != nil {
			return
		}
		a.garbage.Collect(ctx)
		if a.garbage.Freed() == freed {
			return
		}
	}
}

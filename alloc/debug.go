package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/memcheck"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

const debugHolder = "debug mode"

// debugger connects the heaps with a [memcheck.Checker]. It is nil unless debug mode is on, and its methods then do nothing.
//
// It checks no block of a pool that must keep its segments. A graph's blocks overlap and are used after
// they have been freed, and a paused pool has no memory. Such blocks go straight to the cache when they are freed.
type debugger struct {
	alloc   *Allocator
	checker *memcheck.Reporter[*checkedBlock] // Its lock is taken before the allocator's.
	leaks   []BlockInfo                       // Close has yet to return these. The allocator's closing lock guards them.
}

func newDebugger(a *Allocator) *debugger {
	d := &debugger{alloc: a}
	d.checker = memcheck.NewReporter(a.dev, a.config.Timeout, errorOfFinding, d.log)
	return d
}

// checkedBlock is what the debugger knows of a block.
type checkedBlock struct {
	BlockInfo
	handle Block
	meta   *label.Meta
	pool   *Pool
	pauses uint64 // This is the pool's count at the time. If that changes, the block's bytes have been lost.

	room    device.Size                    // In a new block, this many bytes follow what was asked for.
	after   fence.Point                    // In a new block, unchecked work may touch the memory until this point has passed.
	freed   *memcheck.Freed[*checkedBlock] // It is nil while the block is live.
	alone   bool                           // The block was freed with no use but its own stream's.
	overrun error
}

// describe is called under the lock of the block's heap.
func describe(h *heap, b *block) *checkedBlock {
	return &checkedBlock{BlockInfo: infoOf(b), handle: handleOf(b), meta: b.Data.meta, pool: h.pool, pauses: h.pool.pauses}
}

// memory is called under the checker's lock.
func (c *checkedBlock) memory() memcheck.Block[*checkedBlock] {
	return memcheck.Block[*checkedBlock]{Addr: c.Ptr, Size: c.Size, Guard: c.meta.Guard, Info: c}
}

func (d *debugger) checksMemory() bool { return d != nil && d.alloc.info.HoldsData }

// mayBeChecked reports whether debug mode may write to the pool's memory. The device refuses copies to memory that it has not mapped.
func (p *Pool) mayBeChecked() bool { return !p.mustKeepSegments() && !p.hasSource() }

// describeNew returns what writeGuard needs of a block that has just been allocated, or nil if it gets no guard.
func (d *debugger) describeNew(h *heap, b *block) *checkedBlock {
	if !d.checksMemory() || !h.pool.mayBeChecked() {
		return nil
	}
	c := describe(h, b)
	c.room, c.after = b.Size()-b.Data.requested, h.uncheckedUntil
	return c
}

// writeGuard fills the guard of a new block. The block goes without one if earlier work, a pause or Close could undo that.
func (d *debugger) writeGuard(c *checkedBlock) (err error) {
	if c == nil {
		return nil
	}
	if !c.after.Passed() {
		d.waitFor(c.after.Poll)
	}
	d.checker.Lock()
	defer d.checker.Unlock()
	if !c.after.Passed() || !d.isUndisturbed(c) {
		return nil
	}
	guarded := c.memory()
	guarded.Guard = min(c.room, memcheck.MostGuard)
	if err := d.checker.WriteGuard(guarded); err != nil {
		return fmt.Errorf("alloc: writing guard bytes: %w", err)
	}
	if d.isUndisturbed(c) { // A pause that has begun may have saved the contents already.
		c.meta.Guard = guarded.Guard
	}
	return nil
}

// waitFor makes a wait of up to the patience, which only makes the checks more thorough.
func (d *debugger) waitFor(look func(*wait.Blockers)) {
	d.alloc.waitOptionally(d.alloc.patience(1), func(ctx context.Context) wait.Blockers { return wait.Until(ctx, look) })
}

// isUndisturbed reports whether a block is still live, and no pause has come near it.
func (d *debugger) isUndisturbed(c *checkedBlock) (ok bool) {
	_ = d.alloc.withUsableBlock(c.handle, func(*heap, *block) { ok = c.pool.pauses == c.pauses }) // After an error, ok is false.
	return ok
}

// intercept puts a block that is being freed under a hold, so that it can be checked before it is reused. Unless
// the result is nil, the caller passes it to add once it has released the lock of the block's heap.
func (d *debugger) intercept(h *heap, b *block) *checkedBlock {
	if !d.checksMemory() {
		return nil
	}
	checks := h.pool.mayBeChecked()
	if !checks {
		h.uncheckedUntil = h.stream.timeline.Now()
		if !d.checker.MayTouchLive() { // Otherwise the block must wait until the checker has finished with its guard.
			return nil
		}
	}
	c, uses := describe(h, b), h.usesOf(b)
	uses.AddStream(h.stream.timeline)
	uses.Freed()
	c.alone = uses.OnlyStream(h.stream.timeline)
	c.freed = &memcheck.Freed[*checkedBlock]{
		Block: func() (memcheck.Block[*checkedBlock], bool) { return c.memory(), checks && c.pauses == c.pool.pauses },
		Work:  uses.Clone(),
		Hold:  &fence.Hold{Holder: debugHolder, Kind: fence.Check},
	}
	uses.AddHold(c.freed.Hold)
	return c
}

// add hands the checker the blocks that intercept has returned.
func (d *debugger) add(blocks ...*checkedBlock) {
	for _, c := range blocks {
		if c != nil {
			d.checker.Add(c.freed)
		}
	}
}

// checkFreed returns the overrun of a block that has been added, if it can be found now. If only
// the block's own stream has used it, it waits a while for that, so that Free itself can report the fault.
func (d *debugger) checkFreed(c *checkedBlock) (overrun error) {
	if c == nil {
		return nil
	}
	if c.alone {
		d.waitFor(c.freed.Work.Poll)
	}
	d.checker.Run(memcheck.QuarantineBlocks, func() { overrun = c.overrun })
	return overrun
}

func (d *debugger) log(err error) { d.alloc.config.log.Error("memory check failed", "error", err) }

// exclusively empties the quarantine, and calls f while the debugger touches no memory. It calls f outside debug mode too.
func (d *debugger) exclusively(f func()) {
	if d == nil {
		f()
		return
	}
	d.checker.Run(0, f)
}

// flush empties the quarantine, so that its blocks can be reused.
func (d *debugger) flush() { d.exclusively(func() {}) }

// reportFillsUnderWay records in found whether one of the checker's fills may still be running.
func (d *debugger) reportFillsUnderWay(found *wait.Blockers) {
	if d != nil && !d.checker.Idle() {
		found.AddHolder(debugHolder)
	}
}

// errorOfFinding is called under the checker's lock. It leaves an overrun in the block, for Free to return.
func errorOfFinding(f *memcheck.Finding[*checkedBlock]) error {
	c := f.Block.Info
	if f.Err != nil {
		return fmt.Errorf("alloc: checking %v: %w", c.BlockInfo, f.Err)
	}
	corruption := &CorruptionError{What: WriteAfterFree, Block: c.BlockInfo, Offset: f.Offset, Bytes: f.Bytes}
	if c.freed != nil {
		corruption.FreedAt = slices.Clone(c.meta.FreedAt.Frames())
	}
	if !f.AfterFree {
		corruption.What = Overrun
		c.overrun = corruption
	}
	return corruption
}

// liveBlocks returns a function that lists the live blocks of the chosen pools, for the checker to call under its lock.
func (d *debugger) liveBlocks(chosen poolFilter) func() []memcheck.Block[*checkedBlock] {
	return func() (list []memcheck.Block[*checkedBlock]) {
		d.alloc.lockAll()
		defer d.alloc.unlockAll()
		for seg, parts := range d.alloc.layout() {
			for _, part := range parts {
				if b := part.block; chosen(seg.pool) && isLive(b) && part.addr == b.Addr() {
					list = append(list, describe(seg.heap, b).memory())
				}
			}
		}
		return list
	}
}

// rewriteGuards fills the guards of a pool that has lost its contents.
func (d *debugger) rewriteGuards(p *Pool) error {
	if d == nil {
		return nil
	}
	return d.checker.RewriteGuards(d.liveBlocks(p.is))
}

// reportLeaks reports the blocks that are live and not managed. Those of pinned host memory join the device's, in one error.
func (d *debugger) reportLeaks() {
	if d == nil {
		return
	}
	var leaks []BlockInfo
	d.exclusively(func() {
		for _, b := range d.liveBlocks(everyPool)() {
			if !d.alloc.garbage.Has(b.Info.handle) {
				leaks = append(leaks, b.Info.BlockInfo)
			}
		}
	})
	if len(leaks) == 0 {
		return
	}
	root := d.alloc.root.debug
	root.leaks = append(root.leaks, leaks...)
	d.log(&LeakError{leaks})
}

// takeReports returns the faults that have been found since the last call.
func (d *debugger) takeReports() error {
	if d == nil {
		return nil
	}
	return errors.Join(d.checker.TakeReports()...)
}

// takeLeaks returns the leaks that have been found since the last call. It is for Close alone.
func (d *debugger) takeLeaks() error {
	if d == nil || len(d.leaks) == 0 {
		return nil
	}
	err := &LeakError{d.leaks}
	d.leaks = nil
	return err
}

// Check waits for the work on all streams, and reads every guard and all the
// poison. It returns a [*CorruptionError] for each fault, up to 100,
// that has been found since the last Check, also one that Free has returned.
// Outside debug mode it is an error.
func (a *Allocator) Check() error {
	if a.debug == nil {
		return fmt.Errorf("alloc: %w: Check needs debug mode", ErrInvalid)
	}
	if err := a.checkOpen(); err != nil {
		return err
	}
	err := a.await(context.Background(), workOn(a.allStreams()...).poll)
	for _, each := range a.both() {
		each.debug.checker.CheckLive(each.debug.liveBlocks(func(p *Pool) bool { return !p.paused }))
		err = errors.Join(err, each.debug.takeReports())
	}
	return err
}

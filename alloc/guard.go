package alloc

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// arm fills the guard of a new block that has room bytes after it. The block goes
// without one if earlier work, a pause or Close could undo that.
func (d *debugger) arm(s *suspect, room device.Size) error {
	if !d.outwaitUnchecked(s.block.node.heap) {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.undisturbed(s) {
		return nil
	}
	room = min(room, mostGuard)
	if err := d.fill(s.Ptr.Add(s.Size), guardByte, room); err != nil {
		return fmt.Errorf("alloc: writing guard bytes: %w", err)
	}
	if d.undisturbed(s) { // a pause that has begun may have saved the contents already
		s.note.guard = room
	}
	return nil
}

// outwaitUnchecked reports, within the patience, whether all work on the memory in h's cache has ended.
func (d *debugger) outwaitUnchecked(h *heap) bool {
	last, ok := d.unchecked.Load(h)
	if !ok {
		return true
	}
	use := streamUse{h.stream, last.(epoch)}
	if !h.stream.timeline.passed(use.until) {
		d.alloc.patiently(func(ctx context.Context, left *obstacles) { waitOut(ctx, left, use.note) })
	}
	return h.stream.timeline.passed(use.until)
}

// forgetUnchecked drops the frees whose work has ended.
func (d *debugger) forgetUnchecked() {
	for h, last := range d.unchecked.Range {
		if h.(*heap).stream.timeline.passed(last.(epoch)) {
			d.unchecked.CompareAndDelete(h, last)
		}
	}
}

// undisturbed reports whether s is still live, and no pause has come near it.
func (d *debugger) undisturbed(s *suspect) (ok bool) {
	_ = d.alloc.withBlock(s.block, func(*node) error {
		ok = !s.pool.paused && s.pool.pauses == s.pauses
		return nil
	})
	return ok
}

// rearm fills the guards of a pool that has lost its contents.
func (d *debugger) rearm(p *Pool) error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.live(p.is) {
		if s.note.guard > 0 {
			if err := d.fill(s.Ptr.Add(s.Size), guardByte, s.note.guard); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkLive reads the guards of the live blocks, and fills those that were hit again.
func (d *debugger) checkLive() {
	d.exclusively(func() {
		for _, s := range d.live(func(p *Pool) bool { return !p.paused }) {
			if err := d.inspect(s, Overrun, s.Size, s.note.guard, guardByte); err != nil {
				d.report(err)
				d.report(d.fill(s.Ptr.Add(s.Size), guardByte, s.note.guard))
			}
		}
	})
}

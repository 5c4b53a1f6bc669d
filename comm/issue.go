package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
)

// launcher is the launch under way. The attachment's lock guards it. It is part
// of the Comm so that this package allocates nothing for a launch but its Work.
type launcher struct {
	lowered
	ctx     context.Context
	work    *Work
	after   *alloc.Stream
	behind  []deviceorder.Work // the device's step before it
	entered bool               // the engine has been called

	gate    device.Event // carries the order from the caller's stream to the group's
	last    *Work        // the group's launch before it
	places  uint64       // launches so far
	blank   []Work       // for the next launches
	logged  []oplog.Op   // is reused for each launch
	enqueue func(device.Orderer) error

	// cutShort says that a call has failed in the engine, which may have left work that no Work stands for. It needs no lock.
	cutShort atomic.Bool
}

// issue enqueues a batch that has been checked. An error means that the group has failed, or else that nothing was sent.
func (c *Comm) issue(ctx context.Context, ops []checked, at position) (*Work, error) {
	c.waiting.Add(1) // The watchdog times this count until the work is listed.
	defer c.waiting.Add(-1)
	hold, err := c.lock(ctx)
	if err != nil {
		return nil, err
	}
	w, err := c.issueLocked(ctx, hold, ops, at)
	hold.Unlock()
	if err != nil {
		return nil, c.explain(err)
	}
	return w, nil
}

func (c *Comm) issueLocked(ctx context.Context, hold hooks.Guard, ops []checked, at position) (*Work, error) {
	if err := c.lower(ops); err != nil {
		return nil, err
	}
	if graph := at.after.Capturing(); graph != nil {
		return c.record(ctx, hold, ops, at, graph)
	}
	w := newWork(c)
	w.ordered = !c.unordered || at.step != nil
	// To register can block on a peer, so it comes before the group holds up the device's others.
	err := c.equip(w, ops)
	if err == nil {
		err = c.useAll(hold, w, ops)
	}
	if err == nil {
		err = c.dependOnInputs(ops, at)
	}
	if err == nil && w.ordered && !c.order.Enter(c.failed, ctx.Done()) {
		err = cmp.Or(context.Cause(ctx), ErrAborted)
	}
	if err != nil {
		w.discard()
		return nil, err
	}
	if w.ordered {
		defer c.order.Exit()
	}
	return c.launch(ctx, w, ops, at)
}

// lock takes the attachment's lock, which registers the segments that were waiting.
func (c *Comm) lock(ctx context.Context) (hooks.Guard, error) {
	hold, err := c.attachment.Lock(ctx)
	if err != nil || c.hasFailed() {
		hold.Unlock()
		return hooks.Guard{}, cmp.Or(c.Err(), err)
	}
	return hold, nil
}

// lower needs the attachment's lock, like all that follows.
func (c *Comm) lower(ops []checked) error {
	l := &c.launcher.lowered
	l.reset()
	for i := range ops {
		op := &ops[i]
		if op.Kind == Barrier {
			scratch, err := c.scratch.get(c.alloc.Device())
			if err != nil {
				return err
			}
			op.recv, op.share = scratch.slice(0, 1), 1
		}
		l.add(op, c.rank, c.size, c.features.AllToAll)
	}
	return nil
}

// launch enqueues the lowered batch. If the work is ordered, the caller has entered the device's order.
func (c *Comm) launch(ctx context.Context, w *Work, ops []checked, at position) (*Work, error) {
	l := &c.launcher
	l.ctx, l.work, l.after, l.behind, l.entered = ctx, w, at.after, nil, false
	sameStep := false
	if w.ordered {
		l.behind, sameStep = c.order.Admit(w.status, at.step)
	}
	l.places++
	if w.place, w.stream = l.places, c.stream; c.inline {
		w.stream = at.after
	}
	c.logOps(w, ops, sameStep)
	c.list(w)

	err := device.Bind(c.alloc.Device(), l.enqueue)
	l.ctx, l.work, l.behind, l.last = nil, nil, nil, w
	if c.inline {
		defer w.awaitedBy(w.stream)
	}
	if err != nil {
		l.cutShort.Store(l.entered)
		c.fail(err) // the ranks no longer agree on what has been issued
		w.start(friend.Of(w.stream).Mark())
		return nil, err
	}
	w.start()
	if c.hasFailed() { // a call that a revoke has released says that it worked
		return nil, ErrAborted
	}
	return w, nil
}

// equip puts the blocks under the work's hold, and gets the events.
func (c *Comm) equip(w *Work, ops []checked) error {
	for i := range ops {
		op := &ops[i]
		if err := c.alloc.Hold(op.Recv, w.hold); err != nil {
			return err
		}
		if op.Send != op.Recv {
			if err := c.alloc.Hold(op.Send, w.hold); err != nil {
				return err
			}
		}
		for _, b := range op.stagingBlocks() {
			if err := c.alloc.Hold(b, w.hold); err != nil {
				return err
			}
		}
	}
	err := w.addEnd()
	if err == nil && c.timing {
		w.begin, err = c.takeEvent()
	}
	return err
}

// useAll calls use for the blocks that the engine gets.
func (c *Comm) useAll(hold hooks.Guard, w *Work, ops []checked) error {
	for i := range ops {
		smaller, larger := ops[i].engineBlocks()
		if smaller.Size() > larger.Size() {
			smaller, larger = larger, smaller
		}
		// The larger block goes first, since its span serves the other too if they are in place.
		if err := c.use(hold, larger, w); err != nil {
			return err
		}
		if err := c.use(hold, smaller, w); err != nil {
			return err
		}
	}
	return nil
}

// use has a block that is under the work's hold lie in one registration until the work has ended, if the group registers the block.
func (c *Comm) use(hold hooks.Guard, b alloc.Block, w *Work) (err error) {
	if c.registers(b) {
		_, err = friend.Of(c.attachment).Use(hold, b, w.status)
	}
	return err
}

// registers reports whether the engine is given a block as registered memory.
func (c *Comm) registers(b alloc.Block) bool { return friend.Of(c.attachment).Registers(b) }

// enqueueBound is the device's side of launch.
func (c *Comm) enqueueBound(o device.Orderer) error {
	l := &c.launcher
	on, raw := l.work.stream, l.work.stream.Raw()
	if on != l.after {
		if err := o.Record(l.gate, l.after.Raw()); err != nil {
			return err
		}
		if err := o.Wait(raw, l.gate); err != nil {
			return err
		}
	}
	if l.last != nil && !slices.Contains(l.behind, deviceorder.Work(l.last.status)) {
		if err := l.last.holdBack(o, on); err != nil {
			return err
		}
	}
	for _, earlier := range l.behind {
		if err := earlier.HoldBack(o, on); err != nil {
			return err
		}
	}
	if l.work.begin != nil {
		if err := o.Record(l.work.begin, raw); err != nil {
			return err
		}
	}
	l.entered = true
	if err := c.runLowered(l.ctx, raw, false); err != nil {
		return err
	}
	return o.Record(l.work.ends[0], raw)
}

func (c *Comm) runLowered(ctx context.Context, s device.Stream, captured bool) error {
	l := &c.launcher
	if err := enqueueCopies(s, l.copiesIn); err != nil {
		return err
	}
	if len(l.tasks) > 0 {
		if err := c.engine.Launch(ctx, Launch{l.tasks, s, captured}); err != nil {
			return err
		}
	}
	for _, b := range l.zeros {
		if err := s.Fill(b.Ptr, 0, b.Size); err != nil {
			return err
		}
	}
	return enqueueCopies(s, l.copiesOut)
}

// record adds the lowered batch to a graph, on the caller's stream.
func (c *Comm) record(ctx context.Context, hold hooks.Guard, ops []checked, at position, graph *alloc.Graph) (*Work, error) {
	blocks := make([]alloc.Block, 0, 2*len(ops))
	for i := range ops {
		op := &ops[i]
		// The graph must keep a staged block for its copies, although the engine never sees that block.
		if err := cmp.Or(c.alloc.RecordStream(op.Send, at.after), c.alloc.RecordStream(op.Recv, at.after)); err != nil {
			return nil, err
		}
		send, recv := op.engineBlocks()
		blocks = append(blocks, recv, send)
	}
	if err := c.capture(hold, graph, at.after, blocks); err != nil {
		return nil, err
	}
	w := newWork(c)
	w.recordedOn = []recording{{at.after, graph}}
	c.list(w) // the engine may block on its peers here too
	err := device.Bind(c.alloc.Device(), func(device.Orderer) error { return c.runLowered(ctx, at.after.Raw(), true) })
	if errors.Is(err, errors.ErrUnsupported) {
		w.start()
		return nil, fmt.Errorf("capturing: %w", err)
	}
	w.status.Captured = true
	c.logOps(w, ops, false)
	if err != nil {
		c.launcher.cutShort.Store(true)
		c.fail(err)
	}
	w.start()
	_, err = w.Done()
	return w, err
}

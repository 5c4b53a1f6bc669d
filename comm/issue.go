package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
)

// launcher is the launch under way. The attachment's lock guards it. It is part
// of the Comm so that this package allocates nothing for a launch but its Work.
type launcher struct {
	lowered
	ctx     context.Context
	work    *Work
	after   *alloc.Stream
	behind  []*Work // the device's step before it
	entered bool    // the engine has been called

	gate    device.Event // carries the order from the caller's stream to the group's
	last    *Work        // the group's launch before it
	places  uint64       // launches so far
	blank   []Work       // for the next launches
	enqueue func(device.Orderer) error
}

// issue enqueues a batch that has been checked. An error means that the group has failed, or else that nothing was sent.
func (c *Comm) issue(ctx context.Context, ops []checked, at position) (*Work, error) {
	c.waiting.Add(1)
	hold, err := c.lock(ctx)
	if err != nil {
		c.waiting.Add(-1)
		return nil, err
	}
	graph := at.after.Capturing()
	ordered := graph == nil && (!c.unordered || at.step != nil)
	if ordered {
		err = c.lane.enter(ctx, c.failed)
	}
	c.waiting.Add(-1)
	var w *Work
	if err == nil {
		if err = c.lower(ops); err == nil && graph != nil {
			w, err = c.record(ctx, hold, ops, at, graph)
		} else if err == nil {
			w, err = c.launch(ctx, hold, ops, at, ordered)
		}
		if ordered {
			c.lane.leave()
		}
	}
	hold.Unlock()
	if err != nil {
		return nil, c.explain(err)
	}
	return w, nil
}

// lock takes the attachment's lock, which registers the segments that were waiting.
func (c *Comm) lock(ctx context.Context) (hooks.Guard, error) {
	hold, err := c.attachment.Lock(ctx)
	if err != nil || c.failure.Load() != nil {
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
		l.add(op, c.rank, c.size)
	}
	return nil
}

// launch enqueues the lowered batch. If ordered, the caller is in the lane.
func (c *Comm) launch(ctx context.Context, hold hooks.Guard, ops []checked, at position, ordered bool) (*Work, error) {
	w := newWork(c)
	err := c.equip(w, ops)
	if err == nil {
		err = hold.Sync() // the blocks' pool may have resumed since the lock was taken
	}
	if err != nil {
		w.hold.Release()
		w.recycle()
		return nil, err
	}
	l := &c.launcher
	l.ctx, l.work, l.after, l.behind, l.entered = ctx, w, at.after, nil, false
	if ordered {
		l.behind = c.lane.admit(w, at.step)
	}
	l.places++
	if w.place, w.stream = l.places, c.stream; c.inline {
		w.stream = at.after
	}
	c.lane.log(w, ops, ordered && len(c.lane.front) > 1)
	c.list(w)

	err = device.Bind(c.alloc.Device(), l.enqueue)
	l.ctx, l.work, l.behind, l.last = nil, nil, nil, w
	if err != nil {
		c.interrupted.Store(l.entered)
		c.fail(err) // the ranks no longer agree on what has been issued
		w.start(friend.Of(w.stream).Mark())
		if ordered {
			c.lane.withdraw()
		}
		return nil, err
	}
	w.start()
	if c.failure.Load() != nil { // a call that a revoke has released says that it worked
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
	if l.last != nil && !slices.Contains(l.behind, l.last) {
		if err := l.last.holdBack(o, on); err != nil {
			return err
		}
	}
	for _, earlier := range l.behind {
		if err := earlier.holdBack(o, on); err != nil {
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
		blocks = append(blocks, send, recv)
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
	c.lane.log(w, ops, false)
	if err != nil {
		c.interrupted.Store(true)
		c.fail(err)
	}
	w.start()
	_, err = w.Done()
	return w, err
}

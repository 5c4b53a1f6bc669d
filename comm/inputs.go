package comm

import (
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
)

// inputs has the work of other groups that this group's launches may have taken their data from: what
// their streams had waited for, and earlier steps of their plans. If such work fails, this group has passed wrong data on, and must fail too.
type inputs struct {
	mu   sync.Mutex
	list []input // They are in the order of their places.
}

type input struct {
	work  failure.Work
	place uint64 // This is the first of the group's launches to come after the work.
}

// dependOnInputs is for the group's next launch. If an input has failed already, it fails the group, so that nothing wrong is sent.
func (c *Comm) dependOnInputs(ops []checked, at position) error {
	if !slices.ContainsFunc(ops, func(op checked) bool { return op.readsData(c.rank) }) {
		return nil
	}
	for _, w := range append(friend.Of(at.after).Awaited(c.source), at.producers...) {
		if f := w.Failure(); f != nil {
			c.failAfter(f.Cause())
			return ErrAborted
		}
		c.inputs.add(input{w, c.launcher.places + 1})
	}
	return nil
}

func (op *checked) readsData(rank int) bool {
	return op.Send.Size() > 0 || op.Kind == Broadcast && op.Peer == rank
}

// readsResultOf reports whether op takes its data from memory that an earlier operation writes.
func (op *checked) readsResultOf(earlier *checked, rank int) bool {
	source := &op.send
	if source.Size == 0 && op.readsData(rank) { // The root of a broadcast reads its one block.
		source = &op.recv
	}
	return source.overlaps(&earlier.recv)
}

// producer is a Work as the [failure.Work] of a later step of its plan.
type producer struct{ work *Work }

func (p producer) Ended() bool {
	over, _ := p.work.poll()
	return over
}

func (p producer) Failure() failure.Record {
	if p.work.status.Stage() != oplog.Failed {
		return nil
	}
	return p.work.comm.failure.Load()
}

// failAfter fails the group for the failure of work whose results it sends.
func (c *Comm) failAfter(cause error) {
	c.fail(fmt.Errorf("it has waited for work that has failed: %w", cause))
}

// inputsHaveEnded reports whether the inputs of the launches up to a place have ended. It fails the group if one has failed.
func (c *Comm) inputsHaveEnded(place uint64) bool {
	for {
		w := c.inputs.first(place)
		if w == nil {
			return true
		}
		if !w.Ended() {
			return false
		}
		if f := w.Failure(); f != nil {
			c.failAfter(f.Cause())
		}
		c.inputs.remove(w)
	}
}

func (in *inputs) add(next input) {
	in.mu.Lock()
	defer in.mu.Unlock()
	const recent = 8 // A stream has few groups, so a repeat is among the last.
	if !slices.ContainsFunc(in.list[max(len(in.list)-recent, 0):], func(old input) bool { return old.work == next.work }) {
		in.list = append(in.list, next)
	}
}

// first returns the oldest input of the launches up to a place, or nil.
func (in *inputs) first(place uint64) failure.Work {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.list) == 0 || in.list[0].place > place {
		return nil
	}
	return in.list[0].work
}

// remove drops the oldest input, unless another goroutine has.
func (in *inputs) remove(w failure.Work) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.list) > 0 && in.list[0].work == w {
		in.list[0], in.list = input{}, in.list[1:]
	}
}

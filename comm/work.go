package comm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/poll"
)

// Work is an operation that has been enqueued. It need not be waited for.
type Work struct {
	comm *Comm
	pin  *alloc.Pin
	over atomic.Bool

	mu      sync.Mutex
	started bool
	marks   []alloc.Mark
	err     error
}

func newWork(c *Comm) *Work {
	w := &Work{comm: c}
	w.pin = alloc.NewPin(c.name, func() { _, _ = w.poll() })
	return w
}

func (w *Work) start(marks []alloc.Mark, failure error) {
	w.mu.Lock()
	w.started, w.marks, w.err = true, marks, failure
	w.mu.Unlock()
	c := w.comm
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unfinished = append(c.unfinished, w)
}

// poll reports whether the device is done with w. If it is, the error is w's
// outcome; if not, it is why the device could not be asked.
func (w *Work) poll() (over bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.over.Load() || !w.started {
		return w.started, w.err
	}
	for _, m := range w.marks {
		done, err := m.Done()
		if !done {
			return false, err
		}
		w.err = cmp.Or(w.err, err)
	}
	// A revoked kernel ends like one that worked. So the flag is read after the
	// marks: if it is still clear, the work had finished before any revoke.
	w.err = cmp.Or(w.err, w.comm.engine.Err())
	if w.comm.revoked.Load() {
		w.err = ErrAborted
	}
	if w.err == nil {
		w.pin.Release()
	} else {
		w.comm.fail(w.err) // first, so that the blocks' segments stay registered
		w.pin.Spoil()
	}
	w.over.Store(true)
	return true, w.err
}

// Done reports, without waiting, whether the operation has finished well.
// An error means that it has failed, or that it cannot finish.
func (w *Work) Done() (bool, error) {
	if w == nil || w.comm == nil {
		return false, fmt.Errorf("comm: %w: no work", alloc.ErrInvalid)
	}
	c := w.comm
	over, err := w.poll()
	if !over && err == nil {
		if err = c.engine.Err(); c.revoked.Load() {
			err = ErrAborted
		}
	}
	if err != nil {
		return false, fmt.Errorf("%s: %w", c.name, err)
	}
	return over, nil
}

// Wait blocks until the operation has finished or failed, or ctx ends. The end
// of ctx does not stop the operation: [Comm.Abort] does.
func (w *Work) Wait(ctx context.Context) error {
	if ctx == nil {
		return errNoContext
	}
	return poll.Until(ctx, w.Done)
}

// forgetFinished drops work from the front of the list, up to the first that is not over.
func (c *Comm) forgetFinished() {
	for {
		c.mu.Lock()
		for len(c.unfinished) > 0 && c.unfinished[0].over.Load() {
			c.unfinished[0], c.unfinished = nil, c.unfinished[1:]
		}
		if len(c.unfinished) == 0 {
			c.mu.Unlock()
			return
		}
		oldest := c.unfinished[0]
		c.mu.Unlock()
		if over, _ := oldest.poll(); !over {
			return
		}
	}
}

// pollAll reports whether all work is over.
func (c *Comm) pollAll() bool {
	c.mu.Lock()
	works := slices.Clone(c.unfinished)
	c.mu.Unlock()
	all := true
	for _, w := range works {
		over, _ := w.poll()
		all = all && over
	}
	return all
}

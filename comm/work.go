package comm

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// The stages of a Work. In the last two it is over: the device is done with it.
const (
	launching uint32 = iota
	enqueued
	finished
	tainted
)

// Work is operations that have been enqueued. Until it ends, its blocks must not be
// changed, nor its results read: call [Work.Before] for a stream, or [Work.Wait] for
// the host. The blocks may be freed at once, and it need not be waited for.
type Work struct {
	comm    *Comm
	hold    *alloc.Hold
	age     time.Duration // the group's, when it was issued
	place   uint64        // among the group's launches, which end in order, from 1; 0 for other work
	stream  *alloc.Stream // that a launch is on
	ordered bool          // it is in the device's order of issue
	// recordedOn is where captures have taken it in.
	recordedOn []recording

	// Written under the recorder's lock, before the Work is handed out.
	sequence Sequence
	kind     Kind   // of the first operation
	number   uint64 // and its sequence number

	stage    atomic.Uint32 // changed under mu
	duration time.Duration // read once finished

	mu      sync.Mutex
	begin   device.Event   // if timed
	ends    []device.Event // one for each stream that it is on
	room    [1]device.Event
	marks   []mark // in place of ends that could not be recorded
	readers int    // who need the events to stay its own
}

// newWork needs the attachment's lock. It makes many at a time, since
// fresh memory is slow to touch line by line, between locks.
func newWork(c *Comm) *Work {
	l := &c.launcher
	if len(l.blank) == 0 {
		l.blank = make([]Work, 32)
		for i := range l.blank {
			w := &l.blank[i]
			w.comm, w.ends = c, w.room[:0]
			w.hold = alloc.NewHold(c.name, func() { _, _ = w.poll() })
		}
	}
	w := &l.blank[0]
	l.blank, w.age = l.blank[1:], time.Since(c.born)
	return w
}

// mark is a point in a stream's work, as the allocator keeps it.
type mark interface{ Done() (bool, error) }

func (w *Work) issued() time.Time { return w.comm.born.Add(w.age) }

func (w *Work) over() bool { return w.stage.Load() >= finished }

func (w *Work) addEnd() error {
	e, err := w.comm.takeEvent()
	if err == nil {
		w.ends = append(w.ends, e)
	}
	return err
}

// start says that the launch has returned. If the ends have not all been recorded, marks stand for them.
func (w *Work) start(marks ...mark) {
	if len(marks) > 0 {
		w.mu.Lock()
		w.recycle()
		w.marks = append(w.marks, marks...)
		w.mu.Unlock()
	}
	w.stage.Store(enqueued)
}

// recycle needs w.mu, unless nobody else knows of w.
func (w *Work) recycle() {
	w.comm.returnEvents(w.ends...)
	if w.begin != nil {
		w.comm.returnEvents(w.begin)
	}
	w.begin, w.ends, w.room[0] = nil, nil, nil
}

// poll reports whether w is over. If it is not, the error is why the device could not be asked.
func (w *Work) poll() (over bool, err error) {
	if stage := w.stage.Load(); stage != enqueued {
		return stage >= finished, nil
	}
	c := w.comm
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.over() {
		return true, nil
	}
	good := w.place != 0 && w.place <= c.reached.Load()
	if !good {
		if done, err := w.ask(); !done {
			return false, err
		}
		// A kernel that a revoke has ended, here or on a peer, looks like one that worked.
		// So this is asked after the events: if all is still well, the work ended before any revoke.
		c.fail(c.engine.Err())
		good = c.failure.Load() == nil
	}
	if good {
		w.finish()
	} else {
		w.hold.Taint()
		w.stage.Store(tainted)
	}
	if w.ordered {
		c.lane.ended.Add(1)
	}
	if w.readers == 0 {
		w.recycle()
	}
	return true, nil
}

// ask reports whether the device is done with w. It needs w.mu.
func (w *Work) ask() (done bool, err error) {
	done = true
	for i := 0; done && err == nil && i < len(w.ends); i++ {
		done, err = w.ends[i].Done()
	}
	for i := 0; done && err == nil && i < len(w.marks); i++ {
		done, err = w.marks[i].Done()
	}
	if errors.Is(err, device.ErrFault) || errors.Is(err, device.ErrClosed) { // it runs nothing more
		w.comm.fail(err)
		return true, nil
	}
	return done, err
}

// finish needs w.mu.
func (w *Work) finish() {
	c := w.comm
	for seen := c.reached.Load(); seen < w.place && !c.reached.CompareAndSwap(seen, w.place); {
		seen = c.reached.Load()
	}
	w.duration = -1
	if w.begin != nil {
		if elapsed, err := c.timer.Elapsed(w.begin, w.ends[0]); err == nil {
			w.duration = elapsed
		}
	}
	w.hold.Release()
	w.stage.Store(finished)
}

// Done reports, without waiting for the device, whether the work has finished well.
// An error means that it has failed, or that it cannot finish.
func (w *Work) Done() (bool, error) {
	c := w.comm
	over, err := w.poll()
	if !over {
		c.fail(c.engine.Err())
	}
	if c.failure.Load() != nil {
		_, _ = w.poll() // another goroutine may have seen later work finish first
	}
	if w.stage.Load() == finished {
		return true, nil
	}
	return false, c.explain(err)
}

// Wait blocks until the work has finished or failed, or ctx ends. The end of ctx
// does not stop the work: the group's timeout does, or [Comm.Abort].
func (w *Work) Wait(ctx context.Context) error {
	return poll.Until(ctx, w.Done)
}

// Before makes what is enqueued on s from now on wait for the work. It does not block.
//
// The stream also goes on if the work fails, with wrong data. So before results leave
// the device, wait for them and then check [Comm.Err], or call Wait.
//
// While the capture that recorded the work goes on, s must be in it; see [alloc.Graph.Include].
func (w *Work) Before(s *alloc.Stream) error {
	c := w.comm
	s, err := c.alloc.Resolve(s)
	if err != nil {
		return c.named(err)
	}
	for _, r := range w.recordedOn {
		if err := r.before(s); err != nil {
			return c.named(err)
		}
	}
	if s.Capturing() != nil {
		if done, err := w.Done(); done || err != nil {
			return err
		}
		return c.named(invalid("a capture cannot wait for work from outside it; call Wait first"))
	}
	err = device.Bind(c.alloc.Device(), func(o device.Orderer) error { return w.holdBack(o, s) })
	if err == nil && c.failure.Load() != nil {
		_, err = w.Done()
		return err
	}
	return c.named(err)
}

// holdBack makes s wait for w. That can block, so it is done without w.mu, which the allocator needs.
func (w *Work) holdBack(o device.Orderer, s *alloc.Stream) (err error) {
	if s == w.stream || w.over() {
		return nil
	}
	w.mu.Lock()
	ends := w.ends
	w.readers++
	w.mu.Unlock()
	for i := 0; i < len(ends) && err == nil; i++ {
		err = o.Wait(s.Raw(), ends[i])
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.readers--; w.readers == 0 && w.over() {
		w.recycle()
	}
	return err
}

// Sequence returns the group's counts, up to and including this work.
func (w *Work) Sequence() Sequence { return w.sequence }

// Duration returns the time that the work took on the device, with any wait for
// its peers. It reports false unless the group is [WithTiming], and Done or Wait has seen it finish.
func (w *Work) Duration() (time.Duration, bool) {
	if w.stage.Load() != finished || w.duration < 0 {
		return 0, false
	}
	return w.duration, true
}

package comm

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
	"github.com/segalloc/segalloc/internal/poll"
)

// Work is operations that have been enqueued. Until it ends, its blocks must not be
// changed, nor its results read: call [Work.Before] for a stream, or [Work.Wait] for
// the host. The blocks may be freed at once, and it need not be waited for.
type Work struct {
	comm    *Comm
	status  *workStatus // Its stage changes under mu.
	hold    *alloc.Hold
	serial  uint64        // among all the group's work, from 1
	place   uint64        // among the group's launches, which end in order, from 1; 0 for other work
	stream  *alloc.Stream // that a launch is on
	ordered bool          // it is in the device's order of issue
	// recordedOn is where captures have taken it in.
	recordedOn []recording
	sequence   Sequence
	first      atomic.Uint64 // the kind and the number of its first operation, which the watchdog may read during the launch

	mu      sync.Mutex
	begin   device.Event   // if timed
	ends    []device.Event // one for each stream that it is on
	room    [1]device.Event
	marks   []mark // in place of ends that could not be recorded
	readers int    // who need the events to stay its own
}

// workStatus is the part of a Work that blocks, streams, spans and the device's order and recorder keep.
// It lets go of the Work once that is over, so that none of them keeps an ended communicator from being collected.
type workStatus struct {
	oplog.Launch
	work atomic.Pointer[Work]
}

func (s *workStatus) poll() {
	if w := s.work.Load(); w != nil {
		_, _ = w.poll()
	}
}

// Ended tells the hooks whether the work still needs its registrations.
func (s *workStatus) Ended() bool {
	s.poll()
	return s.Stage() == oplog.Finished
}

// HoldBack implements [deviceorder.Work].
func (s *workStatus) HoldBack(o device.Orderer, stream *alloc.Stream) error {
	if w := s.work.Load(); w != nil {
		return w.holdBack(o, stream)
	}
	return nil
}

// blankWork makes many at a time, which is cheaper than to allocate one in each launch.
func (c *Comm) blankWork(n int) []Work {
	works, statuses := make([]Work, n), make([]workStatus, n)
	for i := range works {
		w := &works[i]
		w.comm, w.status, w.ends = c, &statuses[i], w.room[:0]
		w.hold = alloc.NewHold(c.name, w.status.poll)
	}
	return works
}

// newWork needs the attachment's lock.
func newWork(c *Comm) *Work {
	l := &c.launcher
	if len(l.blank) == 0 {
		l.blank = c.blankWork(32)
	}
	w := &l.blank[0]
	l.blank = l.blank[1:]
	return w.issuedNow()
}

func (w *Work) issuedNow() *Work {
	w.status.Issued = time.Now()
	w.status.work.Store(w)
	return w
}

func (w *Work) setFirstOperation(kind Kind, number uint64) { w.first.Store(number<<8 | uint64(kind)) }

func (w *Work) firstOperation() (Kind, uint64) {
	first := w.first.Load()
	return Kind(first), first >> 8
}

// mark is a point in a stream's work, as the allocator keeps it.
type mark interface{ Done() (bool, error) }

func (w *Work) over() bool { return w.status.Stage() >= oplog.Finished }

func (w *Work) succeeded() bool { return w.status.Stage() == oplog.Finished }

func (w *Work) end(stage oplog.Stage) {
	w.status.SetStage(stage)
	w.status.work.Store(nil)
}

// discard ends work that was never launched or listed.
func (w *Work) discard() {
	w.hold.Release()
	w.recycle()
	w.end(oplog.Finished)
}

// awaitedBy has s report it if the work fails.
func (w *Work) awaitedBy(s *alloc.Stream) {
	if !w.succeeded() {
		friend.Of(w.hold).AwaitedBy(s, w.comm.source, w.serial)
		w.comm.precede(w, s)
	}
}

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
	w.status.SetStage(oplog.Enqueued)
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
	if stage := w.status.Stage(); stage != oplog.Enqueued {
		return stage > oplog.Enqueued, nil
	}
	c := w.comm
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.over() {
		return true, nil
	}
	good := w.place != 0 && w.place <= c.finishedUpTo.Load()
	if !good {
		if done, err := w.ask(); !done {
			return false, err
		}
		// A kernel that a revoke has ended, here or on a peer, looks like one that worked.
		// So this is asked after the events: if all is still well, the work ended before any revoke.
		upToDate := c.hasFailed() || c.inputsHaveEnded(w.place) && c.upToDate()
		c.fail(c.engine.Err())
		good = !c.hasFailed()
		if good && !upToDate {
			return false, nil
		}
	}
	if good {
		w.finish()
	} else {
		friend.Of(w.hold).Fail(c.failure.Load())
		w.end(oplog.Failed)
	}
	if w.ordered {
		c.order.NoteEnded()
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
	for seen := c.finishedUpTo.Load(); seen < w.place && !c.finishedUpTo.CompareAndSwap(seen, w.place); {
		seen = c.finishedUpTo.Load()
	}
	w.status.Duration = -1
	if w.begin != nil {
		if elapsed, err := c.timer.Elapsed(w.begin, w.ends[0]); err == nil {
			w.status.Duration = elapsed
		}
	}
	w.hold.Release()
	w.end(oplog.Finished)
}

// Done reports, without waiting for the device, whether the work has finished well.
// An error means that it has failed, or that it cannot finish.
func (w *Work) Done() (bool, error) {
	c := w.comm
	over, err := w.poll()
	if !over {
		c.fail(c.engine.Err())
	}
	if c.hasFailed() {
		_, _ = w.poll() // another goroutine may have seen later work finish first
	}
	if w.succeeded() {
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
// The stream also goes on if the work fails, with wrong data. Its Download and Synchronize then return
// the failure; see [alloc.Stream.ClearFailure]. If results leave the device in any other way, call one of those, or Wait.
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
	w.awaitedBy(s)
	err = device.Bind(c.alloc.Device(), func(o device.Orderer) error { return w.holdBack(o, s) })
	if err == nil && c.hasFailed() {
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
	if !w.succeeded() || w.status.Duration < 0 {
		return 0, false
	}
	return w.status.Duration, true
}

package hooks

import (
	"context"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/lease"
)

// defaultGrace is how long an allocation waits for a new segment to be registered.
// To go on without the registration is safe, since whoever takes the target's lock next registers the segment.
const defaultGrace = 100 * time.Millisecond

// While recalls wait for work, the worker polls that work at intervals that grow from shortestNap to longestNap.
const shortestNap, longestNap = 50 * time.Microsecond, 2 * time.Millisecond

// watcher is the side of an Attachment that the allocator sees.
type watcher Attachment

func (w *watcher) Offer(l *lease.Lease) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !(*Attachment)(w).usable() {
		return
	}
	if len(w.offers) == cap(w.offers) {
		// A stuck target would otherwise keep an entry for every segment there has been.
		before := len(w.offers)
		w.offers = slices.DeleteFunc(w.offers, (*lease.Lease).Ended)
		w.handled += uint64(before - len(w.offers))
		(*Attachment)(w).signalChange()
	}
	w.offers = append(w.offers, l)
	w.offered++
}

func (w *watcher) Flush() {
	at := (*Attachment)(w)
	at.mu.Lock()
	offered := at.offered
	at.startWorker()
	at.mu.Unlock()
	select {
	case at.wake <- struct{}{}:
	default:
	}
	at.mu.Lock()
	defer at.mu.Unlock()
	if !at.awaitChange(func() bool { return at.handled >= offered || at.guard != 0 || at.behind || !at.usable() }) {
		at.behind = at.working
		at.signalChange()
	}
}

// awaitChange waits for the grace period at most until done reports true, and returns its last answer.
// The caller holds at.mu, which is released during the wait. Whatever makes done true must call signalChange.
func (at *Attachment) awaitChange(done func() bool) bool {
	timer := time.NewTimer(at.hooks.grace)
	defer timer.Stop()
	for expired := false; !expired && !done(); {
		if at.changed == nil {
			at.changed = make(chan struct{})
		}
		changed := at.changed
		at.mu.Unlock()
		select {
		case <-changed:
		case <-timer.C:
			expired = true
		}
		at.mu.Lock()
	}
	return done()
}

// signalChange wakes the callers of awaitChange. The caller holds at.mu.
func (at *Attachment) signalChange() {
	if at.changed != nil {
		close(at.changed)
		at.changed = nil
	}
}

func (w *watcher) Recall(l *lease.Lease) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stage == attached && !w.frozen { // Otherwise the teardown deregisters the segment.
		w.recalls = append(w.recalls, l)
		(*Attachment)(w).startWorker()
	}
}

func (w *watcher) Ready(ctx context.Context) bool {
	at := (*Attachment)(w)
	if !at.acquire(ctx) {
		return false
	}
	at.release()
	at.mu.Lock()
	defer at.mu.Unlock()
	return !at.frozen
}

// Needs says no while the target's lock is held. The recall then waits for the work instead.
func (w *watcher) Needs(l *lease.Lease) bool {
	at := (*Attachment)(w)
	if !at.takesSpans || !at.tryAcquire() {
		return false
	}
	defer at.release()
	return !w.spans.want(alloc.Segment(l.Segment()))
}

// usable reports whether the target has neither failed nor begun its teardown. The caller holds at.mu.
func (at *Attachment) usable() bool { return at.stage == attached && at.failure == nil }

// hasWork reports whether the worker has a segment to register or to deregister. The caller holds at.mu.
func (at *Attachment) hasWork() bool {
	return at.stage == attached && len(at.offers)+len(at.recalls) > 0
}

// startWorker starts the worker goroutine if there is work and no worker. The caller holds at.mu.
func (at *Attachment) startWorker() {
	if !at.working && at.hasWork() {
		at.working = true
		go at.work()
	}
}

// work empties the queues. It takes the lock anew for each deregistration, so
// that a long run of them does not keep the application out.
func (at *Attachment) work() {
	nap := shortestNap
	for more := true; more; {
		if at.workOnce() {
			nap = shortestNap
		} else {
			at.nap(nap)
			nap = min(2*nap, longestNap)
		}
		at.mu.Lock()
		more = at.hasWork()
		at.working, at.behind = more, at.behind && more
		at.mu.Unlock()
	}
}

// workOnce registers what is on offer, and serves one recall. It reports false if there are recalls, and all must wait for work on a span.
func (at *Attachment) workOnce() bool {
	if !at.acquire(context.Background()) {
		return true
	}
	defer at.release()
	at.registerOffers()
	l, waiting := at.nextRecall()
	if l != nil {
		at.serveRecall(l)
	}
	return l != nil || !waiting
}

// nextRecall takes the first recall off the queue that no work stands in the way of. It needs the target's lock.
func (at *Attachment) nextRecall() (_ *lease.Lease, waiting bool) {
	at.mu.Lock()
	count := len(at.recalls)
	at.mu.Unlock()
	for range count {
		l := at.next(&at.recalls)
		if l == nil || at.spans.want(alloc.Segment(l.Segment())) {
			return l, waiting
		}
		waiting = true
		(*watcher)(at).Recall(l)
	}
	return nil, waiting
}

// nap waits before the worker asks again whether work has ended. A new segment ends the wait, since an allocation waits for its registration.
func (at *Attachment) nap(d time.Duration) {
	select {
	case <-at.wake:
	case <-at.detached:
	case <-time.After(d):
	}
}

// next takes the first lease off a queue, unless the teardown has begun.
func (at *Attachment) next(queue *[]*lease.Lease) *lease.Lease {
	at.mu.Lock()
	defer at.mu.Unlock()
	if len(*queue) == 0 || at.stage != attached {
		return nil
	}
	l := (*queue)[0]
	(*queue)[0], *queue = nil, (*queue)[1:]
	return l
}

// registerOffers registers the segments offered so far. It needs the target's lock.
func (at *Attachment) registerOffers() {
	at.mu.Lock()
	count := len(at.offers)
	at.mu.Unlock()
	for range count {
		l := at.next(&at.offers)
		if l == nil {
			return
		}
		if l.Claim() {
			at.register(l)
		}
		at.mu.Lock()
		at.handled++
		at.signalChange()
		at.mu.Unlock()
	}
}

func (at *Attachment) register(l *lease.Lease) {
	segment := alloc.Segment(l.Segment())
	var handle Handle
	err := catchPanic(func() (err error) {
		handle, err = at.target.Register(segment)
		return err
	})
	if err == nil {
		at.mu.Lock()
		at.held[segment.ID] = registration{l, handle}
		at.mu.Unlock()
		friend.Of(at.hooks.alloc).RecordRegistration(l)
	}
	if err := at.report(Event{Target: at.name, Segment: segment, Err: err}); err != nil {
		at.fail(err, false)
		l.Release()
	}
}

// serveRecall deregisters a segment that the allocator wants to unmap. If the target returns an error,
// the segment stays mapped, and the teardown tries again. It needs the target's lock.
func (at *Attachment) serveRecall(l *lease.Lease) {
	if err := at.deregister(l); err != nil {
		at.fail(err, false)
		l.Abandon()
	}
}

// deregister ends the spans that include a segment, and then the segment's own registration. It needs the target's lock.
func (at *Attachment) deregister(l *lease.Lease) error {
	r, ok := at.registrationOf(l.Segment().ID)
	if !ok || r.lease != l {
		return nil // The lease was recalled during a registration that then failed.
	}
	if err := at.deregisterSpans(at.spans.over(alloc.Segment(l.Segment()))); err != nil {
		return err
	}
	err := catchPanic(func() error { return at.target.Deregister(r.handle) })
	if err := at.report(Event{Target: at.name, Deregister: true, Segment: alloc.Segment(l.Segment()), Err: err}); err != nil {
		return err
	}
	at.drop(l)
	return nil
}

func (at *Attachment) drop(l *lease.Lease) {
	at.mu.Lock()
	delete(at.held, l.Segment().ID)
	at.mu.Unlock()
	friend.Of(at.hooks.alloc).RecordDeregistration(l)
	l.Release()
}

package hooks

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/deviceorder"
	"github.com/segalloc/segalloc/internal/fanout"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/oplog"
	"github.com/segalloc/segalloc/snapshot"
)

// Handle is a target's name for one registration. It may be any value, since the hooks only pass it back.
type Handle uintptr

// Target is something that segments are registered with, such as a network card.
//
// Its methods are called one at a time, under the target's lock, and mostly on a goroutine of the hooks' own. So its state needs no
// lock of its own if the program touches that state only inside [Attachment.Use], or under [Attachment.Lock].
// The methods should not call the allocator, which may be waiting for them.
//
// An error or a panic fails the target for good, and [Attachment.Use] then returns it. Allocations go on.
// A segment whose Deregister has failed stays mapped, and [Attachment.Close] tries it again.
type Target interface {
	// Register is called once for each segment, after its memory has been mapped.
	Register(alloc.Segment) (Handle, error)
	// Deregister is given a handle that Register has returned, before that segment's memory is unmapped.
	Deregister(Handle) error
}

// SpanTarget is a target that can take adjacent page mappings as one registration, which is called a span.
// The pools that it takes go on paging. It is given each mapping by Register too, and a span only when [Guard.Use] needs one.
type SpanTarget interface {
	Target
	// TakesSpans is asked once, when the target attaches. If it says no, the target is an ordinary one.
	TakesSpans() bool
	// RegisterSpan registers two or more adjacent segments, which come in the order of their addresses. Spans
	// can overlap, but a new one never lies inside an older one. Deregister ends a span before any of its segments.
	RegisterSpan([]alloc.Segment) (Handle, error)
}

// communicator is a target of package comm's. It runs work on the memory, and can hang on its peers.
type communicator interface {
	Target
	// Busy reports, without waiting, whether it has unfinished work.
	Busy() bool
	// Err returns, without waiting, a failure that happened in the background.
	Err() error
	// Revoke stops its work and frees any goroutine that is blocked in it. It is
	// called without the lock. If it cannot, it returns [errors.ErrUnsupported].
	Revoke() error
	// Abort destroys it, with any registrations it still has, without its peers' help.
	Abort() error
	// Owned reports whether Close destroys it. One that is not owned is never aborted unasked.
	Owned() bool
	// Close is the last call to a communicator that is idle and is not aborted.
	Close() error
}

// Event is one call to a target.
type Event struct {
	Target     string
	Deregister bool          // false for a registration
	Segment    alloc.Segment // for a span, its addresses and its pool, with no ID
	Span       int           // the number of segments in a span, and otherwise 0
	Err        error         // nil if the call worked
}

// String formats e as in `register segment 3 (0x7f0000000000, 2 MiB) with "nccl rank 0"`.
func (e Event) String() string {
	what := e.Segment.String()
	if e.Span > 0 {
		what = fmt.Sprintf("a span of %d segments (%v, %v)", e.Span, e.Segment.Addr, e.Segment.Size)
	}
	text := fmt.Sprintf("register %s with %q", what, e.Target)
	if e.Deregister {
		text = fmt.Sprintf("deregister %s from %q", what, e.Target)
	}
	if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	return text
}

// CallError is a registration or deregistration that failed.
type CallError struct{ Event }

func (e *CallError) Error() string { return "cannot " + e.String() }

// Unwrap returns the target's error.
func (e *CallError) Unwrap() error { return e.Err }

// Stats counts the calls that have worked, over all targets there have been.
type Stats struct{ Registrations, Deregistrations int64 }

// Hooks connects one allocator with its targets. It is safe for concurrent use.
type Hooks struct {
	forComm
	*registry
	selection
}

// registry is what all views of the same hooks share.
type registry struct {
	alloc                          *alloc.Allocator
	grace                          time.Duration
	observers                      atomic.Pointer[[]*func(Event)] // The slice is replaced under mu.
	registrations, deregistrations atomic.Int64

	mu       sync.Mutex // It is taken before the allocator's locks.
	attached []*Attachment
	closed   bool

	// The communicators of one device share these two, and the hooks are all that they have in common.
	order    deviceorder.Order
	recorder oplog.Recorder
}

// New returns hooks for a, with nothing attached.
// What attaches takes all pools but those that are [alloc.ByInvitation].
func New(a *alloc.Allocator) *Hooks {
	return (&registry{alloc: a, grace: defaultGrace}).with(selection{})
}

// Allocator returns the allocator whose segments are registered.
func (h *Hooks) Allocator() *alloc.Allocator { return h.alloc }

// Snapshot is [alloc.Allocator.Snapshot]. With ObserveOOM and Logger, it lets package snapshot/dump take the hooks.
func (h *Hooks) Snapshot() *snapshot.Snapshot { return h.alloc.Snapshot() }

// ObserveOOM is [alloc.Allocator.ObserveOOM].
func (h *Hooks) ObserveOOM(f func(e *alloc.OOMError, take func() *snapshot.Snapshot)) (cancel func()) {
	return h.alloc.ObserveOOM(f)
}

// Logger is [alloc.Allocator.Logger].
func (h *Hooks) Logger() *slog.Logger { return h.alloc.Logger() }

// Attach starts keeping t registered. Errors and snapshots call it by name; if another
// attached target has that name, a number is added, as in "dp (2)".
//
// Attach waits up to 100 ms for t to register the segments that exist, and an allocation waits as long for a new segment.
// So give t its work through [Attachment.Use], which waits for as long as it takes, and reports a registration that has failed.
// Unless t is a [SpanTarget], attach it before you allocate the blocks that it is to use, since older blocks may span pages.
func (h *Hooks) Attach(name string, t Target) (*Attachment, error) {
	if h.alloc == nil || t == nil {
		return nil, fmt.Errorf("hooks: %w: nil allocator or target", alloc.ErrInvalid)
	}
	at := newAttachment(h, name, t)
	at.beginSeed()
	if err := h.add(at); err != nil {
		return nil, fmt.Errorf("hooks: attaching %q: %w", name, err)
	}
	at.awaitSeed()
	return at, nil
}

func (h *Hooks) add(at *Attachment) (err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return alloc.ErrClosed
	}
	for _, p := range h.pools {
		if err := h.admit(p); err != nil {
			return err
		}
	}
	for n, name := 2, at.name; slices.ContainsFunc(h.attached, func(other *Attachment) bool { return other.name == at.name }); n++ {
		at.name = fmt.Sprintf("%s (%d)", name, n)
	}
	if at.watch, err = friend.Of(h.alloc).Watch(at.name, (*watcher)(at), h.filter, at.takesSpans, h.pools...); err == nil {
		at.attachmentForComm = friend.Offer(attachmentAPI{at})
		h.attached = append(h.attached, at)
	}
	return err
}

func (h *Hooks) remove(at *Attachment) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.attached = slices.DeleteFunc(h.attached, func(other *Attachment) bool { return other == at })
}

func (h *Hooks) all() []*Attachment {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.attached)
}

// Observe has f called after each call to a target, until cancel is called.
// It runs under that target's lock; calls for different targets can overlap. If it panics, that target fails.
func (h *Hooks) Observe(f func(Event)) (cancel func()) {
	if f == nil {
		return func() {}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.observers.Store(new(append(slices.Clip(h.observing()), &f)))
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.observers.Store(new(slices.DeleteFunc(slices.Clone(h.observing()), func(other *func(Event)) bool { return other == &f })))
	}
}

func (h *Hooks) observing() []*func(Event) {
	if all := h.observers.Load(); all != nil {
		return *all
	}
	return nil
}

// report counts and announces a call, and returns its error.
func (at *Attachment) report(e Event) error {
	h := at.hooks
	var err error
	switch {
	case e.Err != nil:
		err = &CallError{e}
	case e.Deregister:
		h.deregistrations.Add(1)
	default:
		h.registrations.Add(1)
	}
	at.fail(catchPanic(func() error {
		if err != nil {
			h.alloc.Logger().Error("hook failed", "target", e.Target, "error", err)
		}
		for _, f := range h.observing() {
			(*f)(e)
		}
		return nil
	}), false)
	return err
}

// catchPanic calls the program's code, and turns a panic into an error. On a goroutine of the hooks' own
// the program could not recover from it, and on the program's it would leave the target's lock held.
func catchPanic(f func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v\n%s", value, debug.Stack())
		}
	}()
	return f()
}

// Stats returns the counts so far.
func (h *Hooks) Stats() Stats {
	return Stats{h.registrations.Load(), h.deregistrations.Load()}
}

// Close closes every attachment, all at the same time, since one may wait for another.
// Nothing can attach afterwards.
func (h *Hooks) Close(ctx context.Context) error {
	h.mu.Lock()
	h.closed = true
	h.mu.Unlock()
	return fanout.All(h.all(), func(at *Attachment) error { return at.Close(ctx) })
}

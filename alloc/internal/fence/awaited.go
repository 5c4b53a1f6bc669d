package fence

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/poll"
)

// Awaited has the holds of the work that one stream has waited for. A stream goes on after
// such work has failed, so what it has computed is a result only if none has. It is safe for concurrent use.
type Awaited struct {
	mu     sync.Mutex
	holds  []*Hold
	newest []AwaitedWork // It has at most one for each source.
}

// AwaitedWork is one piece of work that a stream has waited for.
type AwaitedWork struct {
	hold   *Hold
	source *failure.Source
	serial uint64
}

// Add records that the stream has waited for the work that a hold stands for. The serial numbers the source's work.
func (a *Awaited) Add(h *Hold, source *failure.Source, serial uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.add(AwaitedWork{h, source, serial})
}

// add is called under the lock.
func (a *Awaited) add(w AwaitedWork) {
	if len(a.holds) == cap(a.holds) { // A stream may wait for millions of operations without being synchronized.
		a.prune()
		a.holds = slices.Grow(a.holds, len(a.holds))
	}
	a.holds = append(a.holds, w.hold)
	a.pruneNewest()
	i := slices.IndexFunc(a.newest, func(n AwaitedWork) bool { return n.source == w.source })
	if i < 0 {
		a.newest = append(a.newest, w)
	} else if a.newest[i].serial < w.serial {
		a.newest[i] = w
	}
}

// AppendDeciding appends the work that decides whether the stream has a result. That is the newest work of each
// source, which fails if any earlier work of the source does, and the failed work that has been reported but not dealt with.
func (a *Awaited) AppendDeciding(list []AwaitedWork) []AwaitedWork {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pruneNewest()
	list = append(list, a.newest...)
	a.prune()
	for _, h := range a.holds {
		if f := h.Failure(); f != nil && f.Reported() {
			list = append(list, AwaitedWork{hold: h})
		}
	}
	return list
}

// Inherit records that the stream has waited for another, whose [Awaited.AppendDeciding] has returned the list.
func (a *Awaited) Inherit(list []AwaitedWork) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, w := range list {
		if !slices.Contains(a.holds, w.hold) { // Two streams that wait for each other would pass the same work back and forth.
			a.add(w)
		}
	}
}

func (a *Awaited) pruneNewest() {
	a.newest = slices.DeleteFunc(a.newest, func(n AwaitedWork) bool {
		if n.hold.Held() {
			return false
		}
		f := n.hold.Failure()
		return f == nil || f.Reported() || f.Handled()
	})
}

// Newest returns the newest work of each source but one, unless that work has succeeded, or the program knows that it has failed.
func (a *Awaited) Newest(except *failure.Source) (list []failure.Work) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.pruneNewest()
	for _, n := range a.newest {
		if n.source != except {
			list = append(list, n.hold)
		}
	}
	return list
}

// prune drops the holds that have nothing to report, and keeps one for each failure. The caller holds the lock.
func (a *Awaited) prune() {
	var seen []failure.Record
	a.holds = slices.DeleteFunc(a.holds, func(h *Hold) bool {
		if h.Held() {
			return false
		}
		f := h.Failure()
		if f == nil || f.Handled() || slices.Contains(seen, f) {
			return true
		}
		seen = append(seen, f)
		return false
	})
}

// Check calls wait, which waits for the stream. It then returns the failure of any work that the stream had waited for before the call.
func (a *Awaited) Check(ctx context.Context, wait func() error) error {
	before := a.SoFar()
	if err := wait(); err != nil {
		return err
	}
	return before.Outcome(ctx)
}

// AwaitedSoFar is the work that a stream had waited for at one moment.
type AwaitedSoFar []*Hold

// SoFar returns the work that the stream has waited for, and that may have a failure to report.
func (a *Awaited) SoFar() AwaitedSoFar {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.prune()
	return slices.Clone(a.holds)
}

// Outcome waits until the owners of the work know that it has ended, and returns its first failure.
func (holds AwaitedSoFar) Outcome(ctx context.Context) error {
	// The newest hold goes first. Collectives end in order, so its owner then knows of the others without asking the device.
	for _, h := range slices.Backward(holds) {
		if err := poll.Until(ctx, func() (bool, error) { return h.Ended(), nil }); err != nil {
			return err
		}
	}
	for _, h := range holds {
		if f := h.Failure(); f != nil {
			return fmt.Errorf("the stream has waited for work that has failed, so it has no results until ClearFailure: %w", f.Report())
		}
	}
	return nil
}

// ForgetFailures drops the holds that have ended.
func (a *Awaited) ForgetFailures() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holds = slices.DeleteFunc(a.holds, func(h *Hold) bool { return !h.Held() })
	a.newest = slices.DeleteFunc(a.newest, func(n AwaitedWork) bool { return !n.hold.Held() })
}

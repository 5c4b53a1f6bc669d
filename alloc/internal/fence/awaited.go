package fence

import (
	"context"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/internal/failure"
	"github.com/segalloc/segalloc/internal/poll"
)

// Awaited has the holds of the work that one stream has waited for. A stream goes on after
// such work has failed, so what it has computed is a result only if none has. It is safe for concurrent use.
type Awaited struct {
	mu    sync.Mutex
	holds []*Hold
}

// Add records that the stream has waited for the work that a hold stands for.
func (a *Awaited) Add(h *Hold) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.holds) == cap(a.holds) { // A stream may wait for millions of operations without being synchronized.
		a.prune()
		a.holds = slices.Grow(a.holds, len(a.holds))
	}
	a.holds = append(a.holds, h)
}

// prune drops the holds that have nothing to report, and keeps one for each failure. The caller holds the lock.
func (a *Awaited) prune() {
	var seen []failure.Record
	a.holds = slices.DeleteFunc(a.holds, func(h *Hold) bool {
		if h.Held() {
			return false
		}
		f := h.failure()
		if f == nil || f.Handled() || slices.Contains(seen, f) {
			return true
		}
		seen = append(seen, f)
		return false
	})
}

// Check calls wait, which waits for the stream. It then returns the failure of any work that the stream had waited for before the call.
func (a *Awaited) Check(ctx context.Context, wait func() error) error {
	a.mu.Lock()
	a.prune()
	holds := slices.Clone(a.holds)
	a.mu.Unlock()
	if err := wait(); err != nil {
		return err
	}
	// The newest hold goes first. Collectives end in order, so its owner then knows of the others without asking the device.
	for _, h := range slices.Backward(holds) {
		if err := poll.Until(ctx, func() (bool, error) { return !h.poll(), nil }); err != nil {
			return err
		}
	}
	for _, h := range holds {
		if f := h.failure(); f != nil {
			return f.Report()
		}
	}
	return nil
}

// ForgetFailures drops the holds that have ended.
func (a *Awaited) ForgetFailures() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holds = slices.DeleteFunc(a.holds, func(h *Hold) bool { return !h.Held() })
}

package comm

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/companion"
	"github.com/segalloc/segalloc/internal/turn"
)

// lane is what the groups of one device share: the order of their work, and the record of it.
//
// Work goes in steps, each of which waits for all of the one before. Outside a
// plan, a step is one Work.
type lane struct {
	once sync.Once
	turn turn.Lock // whoever holds it is in the lane, and may use the next three

	front, behind []*Work // the newest step, and the one before
	step          *planStep

	ended atomic.Uint64 // how much of its work has been seen to end

	recorder
}

// planStep tells one step of one run of a plan from any other.
type planStep struct{ _ byte }

func laneOf(h *hooks.Hooks) *lane {
	l := companion.Of[lane](h)
	l.once.Do(func() {
		l.init(h.Allocator().Device().Info())
	})
	return l
}

// enter waits for the launches of other groups, until ctx ends or the caller's own group fails.
func (l *lane) enter(ctx context.Context, failed <-chan struct{}) error {
	if l.turn.TryLock() || l.turn.Wait(failed, ctx.Done()) {
		return nil
	}
	return cmp.Or(context.Cause(ctx), ErrAborted)
}

func (l *lane) leave() { l.turn.Unlock() }

// admit adds w to the newest step or to a new one, and returns the work that it must wait for.
func (l *lane) admit(w *Work, step *planStep) []*Work {
	if step == nil || step != l.step {
		l.front, l.behind, l.step = l.behind[:0], l.front, step
	}
	l.front, w.ordered = append(l.front, w), true
	return l.behind
}

// withdraw says that the Work just admitted may not have waited, so the next step must.
func (l *lane) withdraw() {
	l.front, l.behind, l.step = append(l.front, l.behind...), nil, nil
}

package stress

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	tick      = 100 * time.Millisecond
	maxStacks = 4 << 20
	// retryAfterFinding is how long a call is repeated once a fault has been found, after which it may fail for good.
	retryAfterFinding = 500 * time.Millisecond
)

// actor is one of a run's goroutines.
type actor struct {
	*run
	name   string
	random *rand.Rand
	step   atomic.Pointer[step] // nil while it only waits for other actors
	ended  chan struct{}
}

// step is what an actor is doing.
type step struct {
	what string
	last atomic.Pointer[error] // the last error of a call that it keeps repeating
	// age is counted in ticks by the supervisor, so a process that is stopped does not seem to hang.
	age time.Duration
}

// actorSet is the actors that have not ended.
type actorSet struct {
	mu     sync.Mutex
	actors []*actor
}

// start runs f on a new actor, whose choices follow from the seed and from id.
func (r *run) start(name string, id uint64, f func(*actor)) *actor {
	a := &actor{run: r, name: name, random: rand.New(rand.NewPCG(r.Seed, id)), ended: make(chan struct{})}
	a.begin("starting")
	r.actorSet.mu.Lock()
	defer r.actorSet.mu.Unlock()
	r.actorSet.actors = append(r.actorSet.actors, a)
	go func() {
		defer close(a.ended)
		defer a.reportPanic()
		debug.SetPanicOnFault(true) // pinned memory may be gone
		f(a)
	}()
	return a
}

// reportPanic turns a panic into a finding.
func (a *actor) reportPanic() {
	if cause := recover(); cause != nil {
		a.keepStacks(string(debug.Stack()))
		a.violation("%s has panicked: %v", a.name, cause)
	}
}

func (t *tally) keepStacks(stacks string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stacks += stacks
}

// begin starts a step, which must end within the timeout.
func (a *actor) begin(what string) { a.step.Store(&step{what: what}) }

// await waits for other actors. The wait cannot count as a hang, because their own steps are timed.
func (a *actor) await(ch <-chan struct{}) {
	a.step.Store(nil)
	<-ch
}

// supervise reports progress until main has ended, or until some actor hangs.
func (r *run) supervise(main *actor) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		select {
		case <-main.ended:
			return
		case <-ticker.C:
		}
		if hung := r.actorSet.overdue(r.Timeout); len(hung) > 0 {
			stacks := make([]byte, maxStacks)
			r.keepStacks(string(stacks[:runtime.Stack(stacks, true)]))
			r.violation("hang: no progress for %v: %s", r.Timeout, strings.Join(hung, "; "))
			return
		}
		if r.Progress != nil {
			r.Progress(r.report())
		}
	}
}

// overdue adds a tick to every step's age, and describes those that have reached the timeout.
func (c *actorSet) overdue(timeout time.Duration) (hung []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.actors = slices.DeleteFunc(c.actors, func(a *actor) bool { return poll.IsClosed(a.ended) })
	for _, a := range c.actors {
		if s := a.step.Load(); s != nil {
			if s.age += tick; s.age > timeout {
				hung = append(hung, fmt.Sprintf("%s, in %s%s", a.name, s.what, because(s.last.Load())))
			}
		}
	}
	return hung
}

// errNotNow is an attempt that found nothing to do, or whose outcome shows nothing.
var errNotNow = errors.New("the moment was not right")

// expected reports whether a sound allocator can return err in a run.
func expected(err error) bool {
	if errors.Is(err, alloc.ErrCorrupt) || errors.Is(err, alloc.ErrLeak) { // debug mode joins these with others
		return false
	}
	for _, target := range []error{errNotNow, monitor.ErrInjected, alloc.ErrOutOfMemory, alloc.ErrBusy, alloc.ErrPaused, context.DeadlineExceeded} {
		if errors.Is(err, target) {
			return true
		}
	}
	return strings.Contains(err.Error(), "could not let go") // a segment's deregistration has failed, and the teardown is yet to come
}

// tolerate reports an error that is not expected. It returns whether there was none at all.
func (a *actor) tolerate(err error) bool {
	if err != nil && !expected(err) {
		a.unexpected(err)
	}
	return err == nil
}

func (a *actor) unexpected(err error) {
	kind := monitor.Violation
	if errors.Is(err, alloc.ErrCorrupt) {
		kind = monitor.Corruption
	}
	a.found(kind, fmt.Sprintf("%s, in %s: unexpected error: %v", a.name, a.step.Load().what, err))
}

// do makes one attempt at an activity, as a step.
func (a *actor) do(what activity, f func() error) bool {
	a.begin(what.String())
	err := f()
	a.count(what, err)
	return a.tolerate(err)
}

// retry repeats a call that is said to be repeatable until it works. If it never does, that is a hang.
func (a *actor) retry(f func() error) {
	began := time.Now()
	for err := f(); !a.tolerate(err) && expected(err) && (!a.hasFindings() || time.Since(began) < retryAfterFinding); err = f() {
		a.step.Load().last.Store(new(err))
		time.Sleep(time.Millisecond)
	}
}

func (a *actor) oneIn(n int) bool { return a.random.IntN(n) == 0 }

func (a *actor) upTo(d time.Duration) time.Duration { return time.Duration(a.random.Int64N(int64(d))) }

func pick[T any](a *actor, from []T) T { return from[a.random.IntN(len(from))] }

// choice is an activity, and its share of an actor's choices.
type choice struct {
	activity
	weight int
	f      func() error
}

// choose does one of the activities that the devices allow. It favours those that have yet to succeed.
func (a *actor) choose(choices []choice) {
	weight := func(m choice) int {
		switch {
		case !a.counts[m.activity].required:
			return 0
		case a.isUntested(m.activity):
			return max(m.weight, 50)
		}
		return m.weight
	}
	var chosen choice
	total := 0
	for _, m := range choices {
		if w := weight(m); w > 0 {
			if total += w; a.random.IntN(total) < w {
				chosen = m
			}
		}
	}
	a.do(chosen.activity, chosen.f)
}

package stress

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

const (
	maxTargets  = 3
	targetPause = 10 * time.Millisecond
	// hooksGrace is how long an allocation waits for one target before it goes on to the next.
	hooksGrace = 100 * time.Millisecond

	seedRule = "rule 3: once attached"
)

// idleTarget registers nothing. The monitor around it still checks every call.
type idleTarget struct{}

func (idleTarget) Register(alloc.Segment) (hooks.Handle, error) { return 0, nil }
func (idleTarget) Deregister(hooks.Handle) error                { return nil }

// target is a target that is attached.
type target struct {
	*hooks.Attachment
	monitor *monitor.Target
	own     hooks.Target
}

// notifyingTarget calls a function before each registration.
type notifyingTarget struct {
	hooks.Target
	before func()
}

func (t notifyingTarget) Register(seg alloc.Segment) (hooks.Handle, error) {
	t.before()
	return t.Target.Register(seg)
}

// targetDriver attaches, uses and closes plain targets.
type targetDriver struct {
	verifier
	targets []*target
}

func (k *rank) register(ctx context.Context, a *actor) {
	r := &targetDriver{verifier: verifier{actor: a, rank: k}}
	choices := []choice{
		{attachTarget, 40, r.renew}, {useTarget, 200, r.use}, {stuckTarget, 3, r.stall}, {stuckAtLimit, 2, r.stallAtLimit},
		{attachToPages, 20, r.attachToPages},
	}
	for ctx.Err() == nil {
		r.choose(choices)
		time.Sleep(r.upTo(targetPause))
	}
	for _, t := range r.targets {
		r.close(t)
	}
}

func (r *targetDriver) attach(h *hooks.Hooks, beforeRegister func()) (t *target, err error) {
	k, t := r.rank, new(target)
	if t.own, err = r.NewTarget(k.index); err != nil {
		return nil, err
	}
	if t.own == nil {
		return nil, errors.New("NewTarget has returned nil")
	}
	name := k.newName("target")
	t.monitor = k.dev.NewTarget(name, notifyingTarget{t.own, beforeRegister})
	if t.Attachment, err = h.Attach(name, t.monitor); err != nil {
		r.closeOwn(t, name)
	}
	return t, err
}

func (r *targetDriver) close(t *target) {
	end := pick(r.actor, []func(context.Context) error{t.Close, t.Abort})
	err := end(context.Background())
	<-t.Done()
	t.monitor.End()
	r.count(closeTarget, err)
	r.tolerate(err)
	r.closeOwn(t, t.Name())
}

// closeOwn closes the user's own target. Any error is a violation, since the run injects none here.
func (r *targetDriver) closeOwn(t *target, name string) {
	if closer, ok := t.own.(io.Closer); ok {
		if err := closer.Close(); err != nil {
			r.violation("%s: closing %q: %v", r.rank.name, name, err)
		}
	}
}

// renew attaches a target, in place of the oldest.
func (r *targetDriver) renew() error {
	if len(r.targets) == maxTargets {
		r.close(r.targets[0])
		r.targets = r.targets[1:]
	}
	t, err := r.attach(r.rank.hooks, func() {})
	if err != nil {
		return err
	}
	r.targets = append(r.targets, t)
	return r.check(t, seedRule, isPublic)
}

func (r *targetDriver) use() error {
	if len(r.targets) == 0 {
		return r.renew()
	}
	i := r.random.IntN(len(r.targets))
	err := r.check(r.targets[i], "rule 1: under its lock", isPublic)
	if err != nil { // it has failed for good, and may hold memory until it is closed
		r.close(r.targets[i])
		r.targets = slices.Delete(r.targets, i, i+1)
	}
	return err
}

// check takes a target's lock, as an application does to use it.
func (r *targetDriver) check(t *target, rule string, takes func(pool) bool) error {
	failed, missed := t.monitor.Failed(), r.rank.registrationCheck(takes)
	guard, err := t.Lock(context.Background())
	if err != nil {
		return err
	}
	defer guard.Unlock()
	if failed {
		r.violation("%s: rule 5: %q can be used after a registration has failed", r.rank.name, t.Name())
	}
	if b := missed(t.monitor); b != nil {
		r.rank.unregistered(rule, t.Name(), b)
	}
	return nil
}

func isPublic(p pool) bool { return !p.private }

// registrationCheck returns a function that finds a block of the pools that a target takes, which is live now, still is then, and is not registered.
func (k *rank) registrationCheck(takes func(pool) bool) (missed func(*monitor.Target) *block) {
	pauses, live := k.pauses.Load(), k.model.live()
	return func(r *monitor.Target) *block {
		for _, b := range live {
			// In this order, since a block may be freed or paused at any moment.
			if takes(b.pool) && !r.Holds(b.Ptr(), b.Size()) && !b.freed.Load() && (!b.pool.pausable || pauses%2 == 0 && k.pauses.Load() == pauses) {
				return b
			}
		}
		return nil
	}
}

func (k *rank) unregistered(rule, target string, b *block) {
	k.violation("%s: %s, %q has not registered all of %v, under the live %v", k.name, rule, target, b.mappings, b)
}

// ownPool returns a pool that has a segment for each block, and the hooks for a target that takes no other.
func (r *targetDriver) ownPool(options ...alloc.PoolOption) (pool, *hooks.Hooks, error) {
	p, err := r.rank.newPool(append(options, alloc.NoSplit(), alloc.ByInvitation(), alloc.PoolPolicy(alloc.Tight))...)
	return pool{Pool: p, private: true}, r.rank.hooks.WithPools(p), err
}

// stall has a target block in a registration. If that stops the allocation or another target, it is a hang.
func (r *targetDriver) stall() error {
	p, only, err := r.ownPool()
	if err != nil {
		return err
	}
	defer r.closePool(p.Pool)
	release := make(chan struct{})
	stuck, err := r.attach(pick(r.actor, []*hooks.Hooks{only, r.rank.hooks.WithAllPools(p.Pool)}), func() { <-release })
	if err != nil {
		return err
	}
	defer r.close(stuck)
	defer close(release)
	other, err := r.attach(only, func() {})
	if err != nil {
		return err
	}
	defer r.close(other)
	b, err := r.rank.alloc(p, 1, nil)
	if err != nil {
		return err
	}
	defer r.free(b)
	if err = other.Sync(context.Background()); err == nil && !other.monitor.Holds(b.Ptr(), b.Size()) {
		r.violation("%s: rule 7: %q has not registered %v while %q is stuck", r.rank.name, other.Name(), b.mappings, stuck.Name())
	}
	return err
}

// stallAtLimit asks for memory that only a stuck target could give back. It succeeds if the error names the target.
func (r *targetDriver) stallAtLimit() error {
	k := r.rank
	size := (2 * device.MiB).RoundUp(k.dev.Info().Granularity)
	p, only, err := r.ownPool(alloc.PoolLimit(2 * size))
	if err != nil {
		return err
	}
	defer r.closePool(p.Pool)
	t, err := r.attach(only, func() {})
	if err != nil {
		return err
	}
	defer r.close(t)
	b, err := k.alloc(p, size, nil)
	if err != nil {
		return err
	}
	guard, err := t.Lock(context.Background())
	defer guard.Unlock()
	if r.free(b); err != nil || !t.monitor.Holds(b.Ptr(), size) {
		return errors.Join(errNotNow, err)
	}
	if b, err = k.alloc(p, 2*size, nil); err == nil {
		r.free(b)
		r.violation("%s: rule 2: pool %q has passed its limit, since a segment that %q holds is not counted", k.name, p.Name(), t.Name())
	}
	if busy, ok := errors.AsType[*alloc.BusyError](err); ok && slices.Contains(busy.Holders, t.Name()) {
		return nil
	}
	return err
}

// checkOrder checks that a new segment reaches targets in the order in which they attached. That shows
// only while nothing else maps memory, and only if none is slow enough to be left behind.
func (k *rank) checkOrder(a *actor) {
	r := &targetDriver{verifier: verifier{actor: a, rank: k}}
	a.do(attachOrder, func() error {
		p, only, err := r.ownPool()
		if err != nil {
			return err
		}
		defer r.closePool(p.Pool)
		var mu sync.Mutex
		var order []int
		for i := range maxTargets {
			t, err := r.attach(only, func() { mu.Lock(); defer mu.Unlock(); order = append(order, i) })
			if err != nil {
				return err
			}
			defer r.close(t)
		}
		began := time.Now()
		b, err := k.alloc(p, 1, nil)
		if err != nil {
			return err
		}
		if r.free(b); time.Since(began) >= hooksGrace {
			return errNotNow
		}
		mu.Lock()
		defer mu.Unlock()
		if len(order) != maxTargets || !slices.IsSorted(order) {
			k.violation("%s: rule 6: of %d targets, a new segment has reached these by the time it is handed out: %v", k.name, maxTargets, order)
		}
		return nil
	})
}

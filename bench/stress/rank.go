package stress

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// The allocator's timeouts are short, so that a run also tests what happens when they expire.
const (
	allocTimeout  = 200 * time.Millisecond
	allocPatience = 10 * time.Millisecond
	historyLength = 256
)

const debugging = "debug:True"

// tunings are settings that lead the allocator down other paths.
var tunings = []string{
	"stacks:True",
	debugging,
	"leeway:0.04",
	"max_split_size_mb:21,garbage_collection_threshold:0.5",
	"roundup_power2_divisions:4,pinned_max_cached_size_mb:1",
}

// pool is a pool of one rank, with what the run may do to it.
type pool struct {
	*alloc.Pool
	pausable bool // maintenance may pause it, so only calls that check for that may touch its blocks
	private  bool // only targets that ask for it register it
}

// rank is one device in one round.
type rank struct {
	*round
	index  int
	name   string
	tuning string
	dev    *monitor.Device
	mem    *alloc.Allocator
	hooks  *hooks.Hooks
	model  model

	defaultPool, lent, pinned pool
	paged                     pool         // seldom has a target, which would keep it whole
	pools                     []pool       // of device memory, for anyone's use
	handoffs                  chan handoff // on their way from one worker to another
	busyWork                  device.Ptr   // see verifier.lag

	names             atomic.Int64 // counts the names that have been given out
	pauses            atomic.Int64 // odd while one of the pools is not in service
	resumeNeedsMemory atomic.Bool  // a resume needs the workers' memory
}

func (g *round) open(a *actor, index int) (_ *rank, err error) {
	k := &rank{round: g, index: index, name: fmt.Sprint("rank ", index), handoffs: make(chan handoff, 8)}
	k.dev = g.monitor.Watch(k.name, g.Devices[index], g.limit)
	k.model.init()
	options := []alloc.Option{
		alloc.WithDefaults(), alloc.WithPolicy(policies[(g.number+index)%len(policies)]),
		alloc.WithLimit(g.limit), alloc.WithTimeout(allocTimeout), alloc.WithPatience(allocPatience),
	}
	// Debug mode waits for the streams at each free, which would leave a GPU's idle.
	if tuning := pick(a, tunings); a.oneIn(2) && (tuning != debugging || !isGPU(g.Devices[index])) {
		k.tuning = tuning
		options = append(options, alloc.WithConf(k.tuning))
	}
	if k.mem, err = alloc.New(k.dev.Outer(), options...); err != nil {
		return nil, err
	}
	k.hooks = hooks.New(k.mem)
	k.checkOrder(a)

	newPool := func(name string, options ...alloc.PoolOption) *alloc.Pool {
		p, poolErr := k.mem.NewPool(name, options...)
		err = errors.Join(err, poolErr)
		return p
	}
	// The lockstep and torch pools release no memory by themselves, so they have limits of their own.
	k.defaultPool = pool{Pool: k.mem.DefaultPool(), pausable: true}
	k.lent = pool{Pool: newPool("lent", alloc.Lent(), alloc.PoolPolicy(alloc.Lean)), pausable: true}
	k.pinned = pool{Pool: k.mem.HostPool(), private: true}
	k.paged = pool{Pool: newPool("paged", alloc.ByInvitation(), alloc.PoolPolicy(pick(a, pagingPolicies))), pausable: a.oneIn(2), private: true}
	k.pools = []pool{
		k.defaultPool, k.lent, k.paged,
		{Pool: newPool("lean", alloc.PoolPolicy(alloc.Lean)), pausable: true},
		{Pool: newPool("lockstep", alloc.Lockstep(), alloc.PoolLimit(g.limit/6)), pausable: true},
		{Pool: newPool("tight", alloc.PoolPolicy(alloc.Tight))},
		{Pool: newPool("torch", alloc.PoolPolicy(alloc.Torch), alloc.PoolLimit(g.limit/4))},
		{Pool: newPool("whole", alloc.NoSplit(), alloc.ByInvitation(), alloc.PoolPolicy(alloc.Tight)), private: true},
	}
	if err == nil && isGPU(g.Devices[index]) {
		k.busyWork, err = g.Devices[index].Map(busyWorkSize.RoundUp(k.dev.Info().Granularity))
	}
	return k, err
}

func (k *rank) newName(kind string) string { return fmt.Sprint(kind, " ", k.names.Add(1)) }

// newPool makes a pool that only its maker uses.
func (k *rank) newPool(options ...alloc.PoolOption) (*alloc.Pool, error) {
	return k.mem.NewPool(k.newName("pool"), options...)
}

// close audits the statistics, gives everything back, and counts what is left. No other actor is running.
func (k *rank) close(a *actor) {
	a.begin("closing the hooks")
	ctx, cancel := context.WithTimeout(context.Background(), k.Timeout)
	defer cancel()
	if err := k.hooks.Close(ctx); err != nil && !hasInjectedCause(err) {
		a.unexpected(err)
	}
	k.dev.EndTargets()
	for len(k.handoffs) > 0 {
		a.retry((<-k.handoffs).ready.Close)
	}
	a.do(audit, k.audit)

	a.begin("giving everything back")
	for _, b := range k.model.live() {
		k.free(a, b)
	}
	for _, p := range k.mem.Pools() {
		a.retry(p.Close)
	}
	a.retry(k.mem.EmptyCache)
	k.dev.ReportMapped("after every block was freed and the cache emptied")
	a.retry(k.mem.Close)
	k.dev.ReportReserved("after the allocator has closed")
	for what, n := range k.dev.Unclosed() {
		k.violation("%s: the allocator has closed, and %d of its %ss have not", k.name, n, what)
	}
	if k.busyWork != 0 && !k.hasFindings() { // every stream has been waited for
		a.tolerate(k.Devices[k.index].Unmap(k.busyWork))
	}
}

package alloc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/graphexec"
	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/trace"
)

// The names of the pools that every allocator has.
const (
	DefaultPoolName = "default"
	HostPoolName    = "pinned-host"
)

// Pool is a set of segments with its own limit, policy and statistics. It is safe for concurrent use.
//
// When memory is short, a pool's idle segments are released for the others, except in the pools that [Allocator.EmptyCache] leaves alone.
type Pool struct {
	// These fields never change.
	alloc    *Allocator
	serial   uint64
	name     string
	id       trace.PoolID
	recorded *trace.Recorded // It gives the pool's events its id. The default pool has none.
	options  poolOptions
	source   SegmentSource // It is the device, unless the options have another.
	policy   policy.Policy
	traits   policy.Traits

	searches    atomic.Uint64 // This is the clock of PyTorch's garbage collection.
	launchOrder graphexec.Order

	// These fields are written under every lock, so any one is enough to read them.
	closed   bool
	paused   bool
	graphs   int    // This counts the graphs that are open, also those that are being captured.
	captures int    // This counts the graphs that are being captured.
	pauses   uint64 // This counts the pauses that have taken the pool's memory. Debug mode's lock is held for a write too.

	// The allocator's lock guards these fields.
	account
	poolPaging
	orphans ordered.Set[*heap]

	turn  chan struct{} // A pause, a resume or a close holds its one slot.
	pause *pause        // It is written under turn and the allocator's lock.
}

type poolOptions struct {
	policy                           Policy
	limit                            device.Size // This is the pool's first limit.
	lent, noSplit, lockstep, invited bool
	pages                            bool
	openToAll                        bool // The pool takes ordinary requests while it has graphs.
	id                               trace.PoolID
	source                           SegmentSource
	forGraphs                        bool // A capture has made the pool, which closes with its last graph.
}

func (a *Allocator) defaultPoolOptions() poolOptions {
	return poolOptions{policy: a.Policy(), pages: a.config.Pages}
}

// PoolOption is a setting for [Allocator.NewPool].
type PoolOption func(*poolOptions)

// PoolPolicy chooses the pool's placement policy. The default is the allocator's.
func PoolPolicy(p Policy) PoolOption { return func(c *poolOptions) { c.policy = p } }

// PoolLimit caps the bytes that the pool reserves. They count towards the allocator's limit too.
func PoolLimit(limit device.Size) PoolOption { return func(c *poolOptions) { c.limit = limit } }

// PoolPages is [WithPages] for one pool. The default is the allocator's.
func PoolPages(allowed bool) PoolOption { return func(c *poolOptions) { c.pages = allowed } }

// Lent lets the default pool use this one's free blocks when it cannot grow, as
// PyTorch's use_on_oom does. A communicator that takes the default pool takes this one too.
func Lent() PoolOption { return func(c *poolOptions) { c.lent = true } }

// NoSplit gives each block a segment of its own.
func NoSplit() PoolOption { return func(c *poolOptions) { c.noSplit = true } }

// Lockstep takes timing out of the pool's placement, so that ranks that make the
// same calls on it get the same segments and offsets, as NVLS needs.
//
// Its segments stay until its own EmptyCache or Close. A block that is freed under
// a collective or another stream's work comes back at a fixed point: a request
// that the cache cannot serve first waits for the older half of such frees, and
// at the pool's own limit for all of them. If the timeout ends that wait, the request fails, since to grow would put the ranks out of step.
//
// The ranks need not reach the allocator's limit or the device's together, so there a request
// fails rather than take the newer half back. Its error then says to set a [PoolLimit].
func Lockstep() PoolOption { return func(c *poolOptions) { c.lockstep = true } }

// ByInvitation has only the targets that name the pool register all of it. The others register just the segments that their work uses.
func ByInvitation() PoolOption { return func(c *poolOptions) { c.invited = true } }

// OpenDuringGraphs lets a pool take ordinary requests while it has graphs, as PyTorch's pools do. A launch
// overwrites the memory that was free when its capture ended, so the program must know which blocks may outlive a launch.
func OpenDuringGraphs() PoolOption { return func(c *poolOptions) { c.openToAll = true } }

// PoolID gives the pool its ID in events and snapshots, for a framework that numbers pools itself. The zero ID leaves the choice to the allocator.
func PoolID(id trace.PoolID) PoolOption { return func(c *poolOptions) { c.id = id } }

// DefaultPool returns the pool that [Allocator.Alloc] uses.
func (a *Allocator) DefaultPool() *Pool { return a.defaultPool }

// Pools returns the device's pools that are open or still have segments, oldest first.
func (a *Allocator) Pools() []*Pool {
	a.lock()
	defer a.unlock()
	return slices.Clone(a.pools)
}

// NewPool makes a pool. No other of [Allocator.Pools] may have its name.
func (a *Allocator) NewPool(name string, options ...PoolOption) (*Pool, error) {
	c := a.defaultPoolOptions()
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	a.lock()
	defer a.unlock()
	var problem string
	switch {
	case name == "":
		problem = "a pool needs a name"
	case name == HostPoolName || a.hasPool(name):
		problem = "the name is taken"
	case !settings.Policy(c.policy).Valid():
		problem = fmt.Sprintf("unknown policy %d", c.policy)
	case c.limit < 0:
		problem = fmt.Sprintf("limit %d is negative", c.limit)
	case c.lent && c.lockstep:
		problem = "a lockstep pool cannot be lent: the ranks would differ in what they borrow"
	case c.lent && c.invited:
		problem = "a lent pool cannot be by invitation: its blocks go where the default pool's go"
	case a.closed.Load():
		return nil, errAllocatorClosed
	default:
		a.serials.namedPool++
		return a.addPool(name, cmp.Or(c.id, trace.PoolID{0, a.serials.namedPool}), c), nil
	}
	return nil, fmt.Errorf("alloc: %w: pool %q: %s", ErrInvalid, name, problem)
}

func (a *Allocator) hasPool(name string) bool {
	a.mu.AssertHeld()
	return slices.ContainsFunc(a.pools, func(p *Pool) bool { return p.name == name })
}

// addPool makes a pool. As in PyTorch, the default pool has the id (0, 0), the program's have (0, n), and those made for graphs (n, 0).
func (a *Allocator) addPool(name string, id trace.PoolID, options poolOptions) *Pool {
	a.mu.AssertHeld()
	a.serials.pool++
	isDefault := id == trace.PoolID{}
	p := &Pool{
		alloc: a, serial: a.serials.pool, name: name, id: id, options: options, source: cmp.Or[SegmentSource](options.source, a.dev),
		account: account{limit: options.limit, totals: new(stats.Totals)}, turn: make(chan struct{}, 1),
	}
	p.policy = policy.New(settings.Policy(options.policy), policy.PoolConfig{
		Default: isDefault, HostMemory: a.isHost(), NoSplit: options.noSplit, Lockstep: options.lockstep, Granularity: a.info.Granularity,
		Pages: options.pages && a.aliaser != nil && !p.hasSource(),
	})
	p.traits = p.policy.Traits()
	if !isDefault {
		p.recorded = &trace.Recorded{PoolID: id}
	}
	a.pools = append(a.pools, p)
	return p
}

// checkPool returns an error unless p is one of a's pools of device memory.
func (a *Allocator) checkPool(p *Pool) error {
	switch {
	case p == nil:
		return fmt.Errorf("alloc: %w: nil pool", ErrInvalid)
	case p.alloc == a.host:
		return fmt.Errorf("alloc: %w: pool %q is not device memory", ErrInvalid, p.name)
	case p.alloc != a:
		return fmt.Errorf("alloc: pool %q %w", p.name, ErrForeign)
	}
	return nil
}

// Name returns the pool's name.
func (p *Pool) Name() string { return p.name }

// IsLockstep reports whether the pool was made with [Lockstep].
func (p *Pool) IsLockstep() bool { return p.options.lockstep }

// Alloc is [Allocator.Alloc] in this pool.
func (p *Pool) Alloc(size device.Size, s *Stream) (Block, error) {
	if p.alloc.isHost() {
		return p.alloc.root.allocateOnHost(size, sizes.Alignment, s, nil)
	}
	return p.allocate(size, s, nil)
}

func (p *Pool) allocateLabelled(size, alignment device.Size, s *Stream, l *label.Label) (Block, error) {
	if p.alloc.isHost() {
		return p.alloc.root.allocateOnHost(size, alignment, s, l)
	}
	return p.allocateAligned(size, alignment, s, l)
}

// The predicates that follow read the pool's state, so their caller holds the allocator's lock or a heap's.

// checkServes returns why the pool takes no requests on a stream now.
func (p *Pool) checkServes(s *Stream) error {
	if _, err := p.alloc.Resolve(s); err != nil {
		return err
	}
	g := s.capture.Load()
	captured := g != nil && g.pool == p
	switch {
	case p.closed && !captured:
		return fmt.Errorf("alloc: pool %q is %w", p.name, ErrClosed)
	case p.paused:
		return p.errPaused()
	case p.graphs > 0 && !captured && !p.options.openToAll:
		return fmt.Errorf("alloc: %w: pool %q serves only captures while it has graphs, whose launches write to its free memory", ErrInvalid, p.name)
	}
	return nil
}

// mustKeepSegments reports whether the pool's segments must stay where they are, idle or not.
func (p *Pool) mustKeepSegments() bool { return p.paused || p.graphs > 0 }

// finished reports whether the pool will never take a request again.
func (p *Pool) finished() bool { return p.closed && p.graphs == 0 }

// inLockstep reports whether the pool's pending frees complete only at fixed points.
func (p *Pool) inLockstep() bool { return p.options.lockstep && !p.closed }

// releasesUnderPressure reports whether the pool gives up its idle segments for other pools.
func (p *Pool) releasesUnderPressure() bool { return p.closed || p.traits.ReleasesUnderPressure }

// poolFilter chooses pools. It runs under the allocator's lock.
type poolFilter func(*Pool) bool

func everyPool(*Pool) bool { return true }

func (p *Pool) is(other *Pool) bool { return p == other }

// Close stops the pool from taking requests, and releases its idle segments. Its live blocks stay
// valid, and its graphs too; their segments are released after they have gone. A paused pool must have
// no live blocks and no graphs. On the default pool and on pinned host memory, Close does nothing.
func (p *Pool) Close() error {
	a := p.alloc
	if p == a.defaultPool || a.closed.Load() {
		return nil
	}
	if err := a.checkNotInSegmentEvent(); err != nil {
		return err
	}
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	defer p.dropWhatIsDone()
	err := p.inTurn(ctx, func() error {
		if err := a.reconfigure(p.markClosed); err != nil {
			return err
		}
		return p.endPause(ctx)
	})
	if err == nil {
		err = a.emptyCache(p.is, p.is)
	}
	return p.named("closing", err)
}

// markClosed is called under every lock.
func (p *Pool) markClosed() error {
	if p.paused && (p.graphs > 0 || p.alloc.peaks.Allocated(p.totals) > 0) {
		return fmt.Errorf("it is %w, and has live blocks or graphs: free them, or resume it", ErrPaused)
	}
	p.closed = true
	p.relistSegments()
	return nil
}

// dropWhatIsDone forgets the empty heaps of a pool that has finished, and then the pool if it has no others.
func (p *Pool) dropWhatIsDone() {
	p.alloc.lock()
	defer p.alloc.unlock()
	for _, h := range slices.Collect(p.heaps.All()) {
		h.lock()
		h.dropIfDone()
		h.unlock()
	}
	p.dropIfDone()
}

func (p *Pool) dropIfDone() {
	a := p.alloc
	a.mu.AssertHeld()
	if p.finished() && p.heaps.Len() == 0 && p.pause == nil {
		a.pools = slices.DeleteFunc(a.pools, p.is)
	}
}

// inTurn runs f while no other pause, resume or close of the pool does.
func (p *Pool) inTurn(ctx context.Context, f func() error) error {
	select {
	case p.turn <- struct{}{}: // A free turn is taken even if ctx has ended.
	default:
		select {
		case p.turn <- struct{}{}:
		case <-ctx.Done():
			return &BusyError{Holders: []string{"an earlier pause or resume"}}
		}
	}
	defer func() { <-p.turn }()
	return f()
}

// named says in an error what was being done to which pool.
func (p *Pool) named(doing string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("alloc: %s pool %q: %w", doing, p.name, err)
}

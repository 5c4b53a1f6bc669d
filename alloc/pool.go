package alloc

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// The names of the pools that every allocator has.
const (
	DefaultPoolName = "default"
	HostPoolName    = "pinned-host"
)

// Pool is a set of segments with its own limit, policy and statistics. It is safe for concurrent use.
type Pool struct {
	alloc *Allocator
	name  string
	id    trace.PoolID
	// recorded gives the pool's events its id. The default pool has none.
	recorded *trace.Recorded
	poolConfig
	searches atomic.Uint64 // the clock of PyTorch's garbage collection

	// Guarded by Allocator.mu.
	account
	mostLive device.Size // as thrift's, in this pool

	// Written under every lock, so any one may read them.
	closed    bool
	paused    bool
	graphs    int    // that live, or are being captured
	captures  int    // of those, the latter
	pauses    uint64 // that have taken its memory; written under debugger.mu too
	transient bool   // closes with its last graph

	turn  chan struct{} // held by a pause, a resume or a close
	pause *pause        // written under turn and Allocator.mu
}

type poolConfig struct {
	policy                           Policy
	initialLimit                     device.Size
	lent, noSplit, lockstep, invited bool
}

// PoolOption is a setting for [Allocator.NewPool].
type PoolOption func(*poolConfig)

// PoolPolicy chooses the pool's placement policy. The default is the allocator's.
func PoolPolicy(p Policy) PoolOption { return func(c *poolConfig) { c.policy = p } }

// PoolLimit caps the bytes that the pool reserves. They count towards the allocator's limit too.
func PoolLimit(limit device.Size) PoolOption { return func(c *poolConfig) { c.initialLimit = limit } }

// Lent lets the default pool use this one's free blocks when it cannot grow, as
// PyTorch's use_on_oom does. Whoever watches the default pool watches this one too.
func Lent() PoolOption { return func(c *poolConfig) { c.lent = true } }

// NoSplit gives each block a segment of its own.
func NoSplit() PoolOption { return func(c *poolConfig) { c.noSplit = true } }

// Lockstep takes timing out of the pool's placement, so that ranks that make the
// same calls on it get the same segments and offsets, as NVLS needs.
//
// Its segments stay until its own EmptyCache or Close. A block that is freed under
// a collective or another stream's work comes back at a fixed point: a request
// that the cache cannot serve first waits for the older half of such frees, and
// at the pool's limit for all of them.
func Lockstep() PoolOption { return func(c *poolConfig) { c.lockstep = true } }

// ByInvitation keeps the pool from every communicator but those that name it.
func ByInvitation() PoolOption { return func(c *poolConfig) { c.invited = true } }

// DefaultPool returns the pool that [Allocator.Alloc] uses.
func (a *Allocator) DefaultPool() *Pool {
	if a.unmade() {
		return nil
	}
	return a.standard.heap.pool
}

// Pools returns the device's pools that are open or still have segments, oldest first.
func (a *Allocator) Pools() []*Pool {
	if a.unmade() {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.pools)
}

// NewPool makes a pool. No other of [Allocator.Pools] may have its name.
func (a *Allocator) NewPool(name string, options ...PoolOption) (*Pool, error) {
	if a.unmade() {
		return nil, errNoAllocator
	}
	c := poolConfig{policy: a.config.policy}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	var problem string
	switch {
	case name == "":
		problem = "a pool needs a name"
	case name == HostPoolName || a.hasPool(name):
		problem = "the name is taken"
	case !c.policy.valid():
		problem = fmt.Sprintf("unknown policy %d", c.policy)
	case c.initialLimit < 0:
		problem = fmt.Sprintf("limit %d is negative", c.initialLimit)
	case c.lent && c.lockstep:
		problem = "a lockstep pool cannot be lent: the ranks would differ in what they borrow"
	case c.lent && c.invited:
		problem = "a lent pool cannot be by invitation: its blocks go where the default pool's go"
	case a.closed.Load():
		return nil, errAllocatorClosed
	default:
		a.lastPool++
		return a.addPool(name, trace.PoolID{0, a.lastPool}, c), nil
	}
	return nil, fmt.Errorf("alloc: %w: pool %q: %s", ErrInvalid, name, problem)
}

// hasPool needs a.mu.
func (a *Allocator) hasPool(name string) bool {
	return slices.ContainsFunc(a.pools, func(p *Pool) bool { return p.name == name })
}

// addPool needs a.mu. As in PyTorch, a program's pools have the ids (0, n), and those made for graphs (n, 0).
func (a *Allocator) addPool(name string, id trace.PoolID, c poolConfig) *Pool {
	p := &Pool{alloc: a, name: name, id: id, poolConfig: c, turn: make(chan struct{}, 1)}
	if p.limit = c.initialLimit; id != (trace.PoolID{}) {
		p.recorded = &trace.Recorded{PoolID: id}
	}
	a.pools = append(a.pools, p)
	return p
}

// checkPool returns an error unless p is one of a's pools of device memory.
func (a *Allocator) checkPool(p *Pool) error {
	switch {
	case p.unmade():
		return errNoPool
	case p.alloc == a.host:
		return fmt.Errorf("alloc: %w: pool %q is not device memory", ErrInvalid, p.name)
	case p.alloc != a:
		return fmt.Errorf("alloc: pool %q %w", p.name, ErrForeign)
	}
	return nil
}

// Name returns the pool's name.
func (p *Pool) Name() string {
	if p.unmade() {
		return ""
	}
	return p.name
}

// Policy returns the pool's placement policy.
func (p *Pool) Policy() Policy {
	if p.unmade() {
		return Lean
	}
	return p.policy
}

// IsLockstep reports whether the pool was made with [Lockstep].
func (p *Pool) IsLockstep() bool { return p != nil && p.lockstep }

func (p *Pool) isDefault() bool { return p == p.alloc.DefaultPool() }

// SetLimit is [Allocator.SetLimit] for the pool's own cap.
func (p *Pool) SetLimit(limit device.Size) error {
	if p.unmade() {
		return errNoPool
	}
	return p.alloc.setLimit(&p.account, limit)
}

// Alloc is [Allocator.Alloc] in this pool.
func (p *Pool) Alloc(size device.Size, s *Stream) (Block, error) { return p.allocNoted(size, s, nil) }

func (p *Pool) allocNoted(size device.Size, s *Stream, l *label) (Block, error) {
	if p.unmade() {
		return Block{}, errNoPool
	}
	a := p.alloc
	if a.parent != nil {
		return a.parent.allocHost(size, s, l)
	}
	s, err := a.Resolve(s)
	if err != nil {
		return Block{}, err
	}
	h, err := s.heapIn(p)
	if err != nil {
		return Block{}, err
	}
	if size == 0 { // heapIn has checked this only if it made the heap
		h.mu.Lock()
		defer h.mu.Unlock()
		return Block{}, h.checkOpen()
	}
	return h.allocate(size, l)
}

// anchored reports whether p's segments must stay, idle or not. It needs any lock.
func (p *Pool) anchored() bool { return p.paused || p.graphs > 0 }

// poolFilter chooses the pools whose idle segments may go. It runs under one of the locks.
type poolFilter func(*Pool) bool

func everyPool(*Pool) bool { return true }

// yields reports whether p gives up idle segments when memory is short. Under
// [Torch] a named pool does not, since PyTorch's do not.
func (p *Pool) yields() bool { return p.closed || !p.lockstep && (p.policy != Torch || p.isDefault()) }

// thrifty reports whether p gives up idle segments to keep the peak low.
func (p *Pool) thrifty() bool { return p.closed || !p.lockstep && p.policy != Torch }

func (p *Pool) is(other *Pool) bool { return p == other }

// EmptyCache is [Allocator.EmptyCache] for this pool alone, also one that that leaves out.
// It releases nothing while the pool is paused or has graphs.
func (p *Pool) EmptyCache() error {
	if p.unmade() {
		return errNoPool
	}
	if err := p.alloc.checkOpen(); err != nil {
		return err
	}
	p.count(func(c *Counters) { c.SyncAllStreams++ })
	if p.lockstep {
		if err := p.outwaitCaptures(); err != nil {
			return p.named("emptying", err)
		}
	}
	return p.alloc.emptyCache(p.is, p.is)
}

// Close stops the pool from taking requests, and releases its idle segments. Its
// live blocks stay valid, and its graphs too; their segments go with a later
// release. A paused pool must have no live blocks and no graphs. On the default
// pool and on pinned host memory, Close does nothing.
func (p *Pool) Close() error {
	if p.unmade() || p.isDefault() || p.alloc.closed.Load() {
		return nil
	}
	a := p.alloc
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	err := p.inTurn(ctx, func() error {
		if err := a.change(p.markClosed); err != nil {
			return err
		}
		return p.forgetPause(ctx)
	})
	if err == nil {
		err = a.emptyCache(p.is, p.is)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.forgetEmpty()
	return p.named("closing", err)
}

// markClosed needs every lock.
func (p *Pool) markClosed() error {
	if p.paused && (p.graphs > 0 || p.total(bothKinds, allocations) > 0) {
		return fmt.Errorf("it is %w, and has live blocks or graphs: free them, or resume it", ErrPaused)
	}
	p.closed = true
	return nil
}

func (p *Pool) inTurn(ctx context.Context, f func() error) error {
	select {
	case p.turn <- struct{}{}:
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

func (p *Pool) named(doing string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("alloc: %s pool %q: %w", doing, p.name, err)
}

// forgetEmpty drops the heaps of closed streams and pools, and then those pools,
// once they have no segment. It needs a.mu.
func (a *Allocator) forgetEmpty() {
	for _, h := range slices.Clone(a.heaps) {
		if h != &a.standard.heap && (h.stream.finished || h.pool.closed && h.pool.graphs == 0) && h.incoming == 0 && h.empty() {
			h.leavePage()
			a.drop(h)
			h.pool.drop(h)
			h.stream.dropHeap(h)
		}
	}
	a.streams = slices.DeleteFunc(a.streams, func(s *Stream) bool { return s.finished && s != a.standard })
	a.pools = slices.DeleteFunc(a.pools, func(p *Pool) bool { return p.closed && p.graphs == 0 && len(p.heaps) == 0 && p.pause == nil })
}

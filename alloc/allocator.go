package alloc

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/callers"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/internal/hostmem"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Allocator caches one device's memory. It is safe for concurrent use.
type Allocator struct {
	// Read on every hit, and rarely written.
	config   config
	tuning   atomic.Pointer[tuning] // written under every lock
	dev      device.Device
	info     device.Info
	standard *Stream
	closed   atomic.Bool    // set under every lock
	stacks   *callers.Table // nil unless they are recorded
	events   recorder

	host   *Allocator // of pinned host memory; nil in that one
	parent *Allocator // the other way
	debug  *debugger  // nil unless in debug mode
	labels *labelTable

	closing   sync.Mutex  // serialises Close
	abandoned atomic.Bool // a lease has been, at some time

	mu        sync.Mutex
	account                        // of all pools together
	pools     []*Pool              // those that are open or still have segments, oldest first
	streams   []*Stream            // those that have not finished closing, oldest first
	graphs    []*Graph             // those that are not closed
	captures  int                  // in progress
	segments  extent.Map[*segment] // those in heaps
	releasing roster               // out of the cache, and not yet unmapped
	unmapping []*segment           // those of them that are in the driver's call
	vacated   roster               // without memory, and keeping their addresses from being used again
	watches   []*Watch             // replaced, never changed, so a copy of the slice can be read unlocked
	observers []*oomObserver       // likewise
	lastID    snapshot.SegmentID
	lastPool  uint64
	lastGraph int
	unmaps    uint64 // segments ever unmapped; unlike the statistic, never reset
	thrift
	lead    lead
	joint   joint
	backoff backoff
}

// New returns an allocator of dev's memory. Closing it leaves dev open.
// It applies the settings in the variable [ConfVariable], and then the options in order.
func New(dev device.Device, options ...Option) (*Allocator, error) {
	if dev == nil {
		return nil, fmt.Errorf("alloc: %w: nil device", ErrInvalid)
	}
	c, err := newConfig(options)
	if err != nil {
		return nil, err
	}
	if info := dev.Info(); info.Granularity <= 0 || info.Granularity%alignment != 0 {
		return nil, fmt.Errorf("alloc: %w: the granularity of %v, %d, is not a multiple of %d", ErrInvalid, info, info.Granularity, alignment)
	}
	a := newAllocator(dev, c, nil)
	a.host = newAllocator(hostmem.Of(dev), c.forHost(), a)
	a.RecordHistory(c.history)
	a.warnOfIneffective()
	return a, nil
}

func newAllocator(dev device.Device, c config, parent *Allocator) *Allocator {
	a := &Allocator{config: c, dev: dev, info: dev.Info(), parent: parent, segments: extent.New[*segment](), labels: &labelTable{byName: map[string]*label{}}}
	a.limit, a.events.device = c.limit, a.info.Ordinal
	a.tuning.Store(&c.tuning)
	if c.stacks {
		a.stacks = callers.NewTable(ownFunctions)
	}
	if c.debug {
		a.debug = &debugger{alloc: a}
	}
	name := DefaultPoolName
	if parent != nil {
		name = HostPoolName
	}
	a.addPool(name, trace.PoolID{}, poolConfig{policy: c.policy})
	a.standard = a.addStream(dev.DefaultStream(), false)
	return a
}

// Device returns the device whose memory a hands out.
func (a *Allocator) Device() device.Device {
	if a.unmade() {
		return nil
	}
	return a.dev
}

// Policy returns the default pool's placement policy.
func (a *Allocator) Policy() Policy {
	if a.unmade() {
		return Lean
	}
	return a.config.policy
}

// Timeout returns the bound set by [WithTimeout].
func (a *Allocator) Timeout() time.Duration {
	if a.unmade() {
		return DefaultTimeout
	}
	return a.config.timeout
}

// Logger returns the logger set by [WithLogger], or one that discards.
func (a *Allocator) Logger() *slog.Logger {
	if a.unmade() {
		return slog.New(slog.DiscardHandler)
	}
	return a.config.log
}

// SetLimit changes the cap on reserved bytes; zero removes it. Memory that is
// already reserved stays: the cap is checked when a segment is to be mapped.
func (a *Allocator) SetLimit(limit device.Size) error {
	if a.unmade() {
		return errNoAllocator
	}
	return a.setLimit(&a.account, limit)
}

func (a *Allocator) setLimit(of *account, limit device.Size) error {
	if limit < 0 {
		return fmt.Errorf("alloc: %w: limit %d is negative", ErrInvalid, limit)
	}
	return a.change(func() error {
		of.limit = limit
		return a.checkOpen()
	})
}

// Alloc returns size bytes for use on stream s, where nil is the default stream.
// The contents are undefined. Zero bytes give the empty block. The block is in
// the default pool, or while s is being captured, in the graph's pool.
//
// The block may have been freed on s a moment ago, with work on it still
// running. To use it on another stream, order that stream after s and call
// [Allocator.RecordStream].
//
// When memory cannot be had, the error is an [*OOMError]. A size of 2^60 or more
// gets one at once, with no event, count or call to the handler.
func (a *Allocator) Alloc(size device.Size, s *Stream) (Block, error) {
	if a.unmade() {
		return Block{}, errNoAllocator
	}
	if s == nil {
		s = a.standard
	}
	if s.heap.alloc != a {
		_, err := a.Resolve(s)
		return Block{}, err
	}
	return s.heap.allocate(size, nil)
}

// allocate takes its own locks.
func (h *heap) allocate(size device.Size, l *label) (Block, error) {
	if size <= 0 || size >= maxRequest {
		return Block{}, h.refuse(size)
	}
	r := newRequest(size, size)
	h.mu.Lock()
	// PyTorch looks at its pending frees before every search, so Torch must too.
	if h.direct && (len(h.pending) == 0 || h.policy != Torch && !h.cramped(r)) {
		var n *node
		if r.kind == small { // place, by hand: it is too large to be inlined
			n = h.free[smallShelf].bestFit(r.rounded)
		} else {
			n = h.placeLarge(r.rounded)
		}
		if n != nil {
			h.carve(n, r, h.smallestSplit[r.kind%kinds], l.plainNote())
			b := n.block()
			if h.behind() {
				h.unlockAndCatchUp()
			} else {
				h.mu.Unlock()
			}
			return b, nil
		}
	}
	h.mu.Unlock()
	return h.allocSlow(size, l)
}

// refuse returns the error, if any, of a request that takes no memory.
func (h *heap) refuse(size device.Size) error {
	if _, err := h.alloc.Resolve(h.stream); err != nil || size == 0 {
		return err
	}
	if size < 0 {
		return fmt.Errorf("alloc: %w: size %d is negative", ErrInvalid, size)
	}
	return h.pool.explain(size, size, nil)
}

// Free gives a block of any pool back. It does not wait: work that is already
// enqueued on the block's stream, or on a stream recorded for it, may go on using it.
//
// In debug mode it does wait, up to the patience, and returns a
// [*CorruptionError] if the block was overrun. The block is freed all the same.
func (a *Allocator) Free(b Block) error {
	n := b.node
	if n == nil {
		return a.checkOpen()
	}
	h := n.heap
	if !a.owns(h) {
		return errForeignBlock(b)
	}
	h.mu.Lock()
	// A heap that is direct is open.
	if !h.direct || n.gen != b.gen || n.requested != b.size || n.uses != nil {
		return h.checkAndFree(b)
	}
	h.withdraw(n)
	if h.alloc.events.on() {
		h.post(n, trace.FreeRequested, trace.FreeCompleted)
	}
	h.putBack(n)
	if h.behind() {
		h.unlockAndCatchUp()
	} else {
		h.mu.Unlock()
	}
	return nil
}

// checkAndFree needs h.mu, and releases it.
func (h *heap) checkAndFree(b Block) error {
	if err := h.checkOrUnlock(b); err != nil {
		return err
	}
	if n := b.node; b.size != n.requested {
		whole := n.block()
		h.mu.Unlock()
		return fmt.Errorf("alloc: %w: %v is a slice; free %v", ErrInvalid, b, whole)
	}
	return h.freeSlowAndUnlock(b.node)
}

// freeSlowAndUnlock frees any live block. It needs h.mu, and releases it.
func (h *heap) freeSlowAndUnlock(n *node) error {
	a := h.alloc
	if n.note.allocatedAt() != nil && (a.debug != nil || a.events.on()) { // with a stack, the note is the block's own
		b := n.block()
		h.mu.Unlock()
		at := a.stacks.Capture()
		if _, err := a.lockBlock(b); err != nil {
			return err
		}
		n.note.freed = at
	}
	h.revoke(n)
	if g := h.stream.capture.Load(); g != nil {
		g.hold(n) // the captured work may use it
	}
	suspect := h.detain(n)
	u, uncached := n.uses, h.uncached(n)
	if u != nil {
		n.seg.shared = n.seg.shared || len(u.pins) > 0
		h.deferFree(n)
	} else {
		h.complete(n)
	}
	h.unlock()
	if u != nil {
		u.mark()
	}
	if uncached {
		h.releaseUncached()
	}
	if suspect != nil {
		return a.debug.admit(suspect)
	}
	return nil
}

func (a *Allocator) checkOpen() error {
	if a.unmade() {
		return errNoAllocator
	}
	if a.closed.Load() {
		return errAllocatorClosed
	}
	return nil
}

// bounded gives the allocator's timeout to a context that has no deadline.
func (a *Allocator) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, a.config.timeout)
}

func (a *Allocator) lockAll() {
	a.mu.Lock()
	for _, h := range a.heaps {
		h.mu.Lock()
	}
}

func (a *Allocator) unlockAll() {
	for _, h := range a.heaps {
		h.mu.Unlock()
	}
	a.mu.Unlock()
}

// change runs f under every lock, and then has each heap take in what has changed.
func (a *Allocator) change(f func() error) error {
	a.lockAll()
	defer a.unlockAll()
	err := f()
	for _, h := range a.heaps {
		h.refresh()
	}
	return err
}

// allHeaps returns those of the chosen pools. It takes a.mu.
func (a *Allocator) allHeaps(chosen poolFilter) []*heap {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(a.heaps), func(h *heap) bool { return !chosen(h.pool) })
}

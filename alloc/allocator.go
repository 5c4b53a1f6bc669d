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
	"github.com/segalloc/segalloc/internal/clock"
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

	// Those who want every lock hold mu for long, so they queue here, and the others wait for one of them at most.
	lobby sync.Mutex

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
	a.limit, a.events.device, a.events.clock = c.limit, a.info.Ordinal, clock.NewWall()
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
	a.lobby.Lock()
	a.mu.Lock()
	a.lobby.Unlock()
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

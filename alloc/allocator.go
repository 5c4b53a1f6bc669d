package alloc

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/snapshot"
)

// Allocator caches one device's memory. It is safe for concurrent use.
type Allocator struct {
	// Read on every hit, and rarely written.
	config   config // its limit is guarded by mu
	dev      device.Device
	info     device.Info
	standard *Stream
	closed   atomic.Bool // set under every lock
	events   recorder

	closing sync.Mutex // serialises Close

	mu        sync.Mutex
	streams   []*Stream            // those that are open or still have segments, oldest first
	segments  extent.Map[*segment] // those in service
	releasing []*segment           // out of the cache, and not yet unmapped
	watches   []*Watch             // replaced, never changed, so a copy of the slice can be read unlocked
	lastID    snapshot.SegmentID
	promised  device.Size // bytes being mapped, and not yet counted as reserved
	unmaps    uint64      // segments ever unmapped; unlike the statistic, never reset
	highWater device.Size // the most ever reserved
	backoff   backoff
	books     books
}

// New returns an allocator of dev's memory. Closing it leaves dev open.
func New(dev device.Device, options ...Option) (*Allocator, error) {
	if dev == nil {
		return nil, fmt.Errorf("alloc: %w: nil device", ErrInvalid)
	}
	c := config{timeout: DefaultTimeout, patience: DefaultPatience}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	if err := c.validate(); err != nil {
		return nil, err
	}
	info := dev.Info()
	if info.Granularity <= 0 || info.Granularity%alignment != 0 {
		return nil, fmt.Errorf("alloc: %w: the granularity of %v, %d, is not a multiple of %d", ErrInvalid, info, info.Granularity, alignment)
	}
	a := &Allocator{config: c, dev: dev, info: info, segments: extent.New[*segment]()}
	a.events.device = info.Ordinal
	a.standard = a.addStream(dev.DefaultStream(), false)
	return a, nil
}

// Device returns the device whose memory a hands out.
func (a *Allocator) Device() device.Device { return a.dev }

// Policy returns the placement policy.
func (a *Allocator) Policy() Policy { return a.config.policy }

// Timeout returns the bound set by [WithTimeout].
func (a *Allocator) Timeout() time.Duration { return a.config.timeout }

// SetLimit changes the cap on reserved bytes; zero removes it. Memory that is
// already reserved stays: the cap is checked when a segment is to be mapped.
func (a *Allocator) SetLimit(limit device.Size) error {
	if limit < 0 {
		return fmt.Errorf("alloc: %w: limit %d is negative", ErrInvalid, limit)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.config.limit = limit
	return a.checkOpen()
}

// Alloc returns size bytes for use on stream s, where nil is the default stream.
// The contents are undefined. Zero bytes give the empty block.
//
// The block may have been freed on s a moment ago, with work on it still
// running. To use it on another stream, order that stream after s and call
// [Allocator.RecordStream].
//
// When memory cannot be had, the error is an [*OOMError]. A size of 2^60 or more
// gets one at once, with no event, count or call to the handler.
func (a *Allocator) Alloc(size device.Size, s *Stream) (Block, error) {
	if s == nil {
		s = a.standard
	}
	h := &s.heap
	if h.alloc != a || size <= 0 || size >= maxRequest {
		return Block{}, a.refuse(size, s)
	}
	r := newRequest(size)
	h.mu.Lock()
	// PyTorch looks at its pending frees before every search, so Torch must too.
	if h.state == heapOpen && (h.policy != Torch || len(h.pending) == 0) {
		if n := h.free[r.kind].bestFit(r.rounded); n != nil {
			b := h.carve(n, r.size, r.rounded)
			h.unlock()
			return b, nil
		}
	}
	h.mu.Unlock()
	return a.allocSlow(h, r)
}

// refuse returns the error, if any, of a request that takes no memory.
func (a *Allocator) refuse(size device.Size, s *Stream) error {
	if _, err := a.Resolve(s); err != nil || size == 0 {
		return err
	}
	if size < 0 {
		return fmt.Errorf("alloc: %w: size %d is negative", ErrInvalid, size)
	}
	return a.describeOOM(size, nil)
}

// Free gives a block back. It does not wait: work that is already enqueued on
// the block's stream, or on a stream recorded for it, may go on using it.
func (a *Allocator) Free(b Block) error {
	n := b.node
	if n == nil {
		return a.checkOpen()
	}
	h, err := a.lockBlock(b)
	if err != nil {
		return err
	}
	if b.size != n.requested {
		whole := n.block()
		h.mu.Unlock()
		return fmt.Errorf("alloc: %w: %v is a slice; free %v", ErrInvalid, b, whole)
	}
	h.revoke(n)
	if u := n.uses; u != nil {
		h.deferFree(n)
		h.unlock()
		u.mark()
		return nil
	}
	h.complete(n)
	h.unlock()
	return nil
}

func (a *Allocator) checkOpen() error {
	if a.closed.Load() {
		return errAllocatorClosed
	}
	return nil
}

func (a *Allocator) lockAll() {
	a.mu.Lock()
	for _, s := range a.streams {
		s.heap.mu.Lock()
	}
}

func (a *Allocator) unlockAll() {
	for _, s := range a.streams {
		s.heap.mu.Unlock()
	}
	a.mu.Unlock()
}

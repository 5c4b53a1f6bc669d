// Package streamalloc gives an allocator the interface and the meaning of cuMemAllocAsync and cuMemFreeAsync.
// It is for a runtime that knows memory by its address, and streams by the driver's handles.
//
//	front := streamalloc.New(mem.Allocator)
//	p, err := front.Alloc(size, stream) // for work on stream, and on streams that are ordered after it
//	err = front.FreeOn(p, other)        // after the work that other has by now
//
// # Transient and kept streams
//
// A stream that the runtime has made is transient: the runtime may destroy or capture it without notice. The allocator touches
// such a stream only during a call that names it, since the driver crashes on one that has been destroyed. Each call first asks the driver
// whether the handle has gone to a new stream, and whether the stream is being captured. A free also records an event for each 256 KiB, and for
// the stream's last block. A block that is allocated during a capture comes from a pool of that graph's own, which is kept until the
// driver has destroyed the graph. On a GPU, the runtime's own streams need a driver for CUDA 12.0 or later.
//
// A runtime that can give notice calls [Allocator.KeepStream], which spares it those driver calls, and the waits below.
// Such a stream is said to be kept. A capture that the runtime tells of is announced, and any other is followed.
//
// # Waits for the whole device
//
// Where the allocator must know that a transient stream has finished, it waits for the whole device. That happens:
//
//   - when a request would fail otherwise, and in EmptyCache, Pause and the Close of a graph, a pool or the allocator;
//   - in Resize, and in debug mode at a free that does not name the block's stream;
//   - each time that 64 handles have gone to new streams, so that the caches of the old streams come back.
//
// The driver fails every capture that is under way at such a wait, and cannot be asked whether there is one. No wait begins during an
// announced capture. So if other threads use the allocator while one captures, call [Allocator.AnnounceCapture] for a transient stream too.
//
// A cache hit takes the locks of its stream's cache and of one of a thousand shards of addresses, and no other.
package streamalloc

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// ErrNoBlock means that an address is not that of one of the Allocator's live blocks. It matches [alloc.ErrInvalid] too.
var ErrNoBlock = fmt.Errorf("%w: no live block", alloc.ErrInvalid)

// Allocator allocates from an [alloc.Allocator] by stream handle, and frees by address. It is safe for concurrent use.
// It needs no closing: its blocks and streams end with the allocator behind it.
type Allocator struct {
	blocks byAddress // It comes first, so that each of its shards lies in one cache line.

	alloc         *alloc.Allocator
	interop       device.Interop // It is nil if no other library can make streams on the device.
	defaultStream *stream
	streams       atomic.Pointer[map[device.StreamID]*stream] // The map is read with no lock, and copied for each change.
	captures      followedCaptures

	mu   sync.Mutex      // It is held while streams changes, and guards gone.
	gone []*alloc.Stream // These transient streams have lost their handles to others.
}

// New returns an Allocator that takes its memory from a.
func New(a *alloc.Allocator) *Allocator {
	f := &Allocator{alloc: a, defaultStream: &stream{Stream: a.DefaultStream()}}
	f.interop, _ = a.Device().(device.Interop)
	f.streams.Store(&map[device.StreamID]*stream{0: f.defaultStream})
	return f
}

// Alloc returns the address of size bytes for work on a stream, where 0 is the default stream. Zero bytes give the address 0.
// Another stream may use them once it is ordered after this call. When memory cannot be had, the error is an [*alloc.OOMError].
func (f *Allocator) Alloc(size device.Size, id device.StreamID) (device.Ptr, error) {
	return f.AllocIn(f.alloc.DefaultPool(), size, id)
}

var errNilPool = fmt.Errorf("streamalloc: %w: nil pool", alloc.ErrInvalid)

// AllocIn is Alloc in one of the allocator's pools.
func (f *Allocator) AllocIn(pool *alloc.Pool, size device.Size, id device.StreamID) (device.Ptr, error) {
	if pool == nil {
		return 0, errNilPool
	}
	on, err := f.begin(id)
	if err != nil {
		return 0, err
	}
	defer on.end()
	b, err := pool.Alloc(size, on.Stream)
	if err == nil && size > 0 {
		f.add(b, on)
	}
	return b.Ptr(), err
}

// AllocAt is [alloc.Pool.AllocAt] for a handle.
func (f *Allocator) AllocAt(pool *alloc.Pool, p device.Ptr, size device.Size, id device.StreamID) error {
	if pool == nil {
		return errNilPool
	}
	on, err := f.begin(id)
	if err != nil {
		return err
	}
	defer on.end()
	b, err := pool.AllocAt(p, size, on.Stream)
	if err == nil {
		f.add(b, on)
	}
	return err
}

func (f *Allocator) add(b alloc.Block, on call) {
	e := entry{Block: b, stream: on.stream, counted: on.isTransient()}
	if e.counted {
		on.live.Add(1)
	}
	f.blocks.add(e)
}

// FreeOn frees the block that starts at p, after the work that a stream has by now. All other work
// on the block must be ordered before that. It does not wait. The address 0 is accepted.
func (f *Allocator) FreeOn(p device.Ptr, id device.StreamID) error {
	e, found := f.blocks.remove(p)
	if !found {
		return f.checkEmpty(p)
	}
	on, err := f.begin(id)
	if err == nil {
		defer on.end()
		err = f.orderAfter(e, on)
	}
	if err != nil {
		f.blocks.add(e)
		return err
	}
	return f.free(e)
}

// orderAfter keeps a block from being reused before a stream has finished. A runtime's garbage collector often frees on an idle
// stream. The block is then reused at once, so each step gets the same addresses, and the runtime need not capture its graphs again.
func (f *Allocator) orderAfter(e entry, on call) error {
	if on.stream == e.stream && on.Capturing() == nil {
		return nil
	}
	if on.touchable && on.Capturing() == nil {
		if idle, err := f.interop.Idle(on.ID()); idle || err != nil {
			return err
		}
	}
	return f.alloc.RecordStream(e.Block, on.Stream)
}

// Free frees a block after the work on the stream that it was allocated on, which may have been destroyed since.
// Prefer [Allocator.FreeOn]: after Free, other streams can have the memory only once a call has named its stream again, or after a wait for the whole device.
//
// It cannot ask that stream whether it is being captured. If an unannounced capture has used the block, and no call during
// that capture has named the stream, free with FreeOn instead, or keep the block for as long as the graph.
func (f *Allocator) Free(p device.Ptr) error {
	e, found := f.blocks.remove(p)
	if !found {
		return f.checkEmpty(p)
	}
	if c := e.stream.capture.Load(); c != nil && c.tryEnter(e.stream) {
		defer c.leave() // The capture may still be under way, so its graph holds the block.
	}
	return f.free(e)
}

func (f *Allocator) free(e entry) error {
	err := f.alloc.Free(e.Block)
	isLast := e.counted && e.stream.live.Add(-1) == 0
	if e.stream.isTransient() {
		// Other streams can have the memory only once an event follows this free, and they cannot record one
		// themselves. Small frees share an event, but after its last block the stream may never be named again.
		timeline := friend.Of(e.stream.Stream).Timeline()
		timeline.Now().CoverFree(e.Size())
		if isLast {
			timeline.WantEvent()
		}
	}
	return err
}

// checkEmpty returns the result of freeing an address at which no block starts.
func (f *Allocator) checkEmpty(p device.Ptr) error {
	if p != 0 {
		return noBlockError(p)
	}
	return f.alloc.Free(alloc.Block{})
}

// noBlockError is formatted late, since a runtime with several allocators may try each in turn for every free.
type noBlockError device.Ptr

func (e noBlockError) Error() string {
	return fmt.Sprintf("streamalloc: %v starts at %v", ErrNoBlock, device.Ptr(e))
}
func (noBlockError) Unwrap() error { return ErrNoBlock }

// Lookup returns the live block that holds p, for calls such as those of package comm. If there is none, the block is empty.
func (f *Allocator) Lookup(p device.Ptr) alloc.Block {
	if e, found := f.blocks.find(p); found {
		return e.Block
	}
	_, b, _ := f.alloc.Lookup(p)
	return b
}

// RecordStream is [alloc.Allocator.RecordStream] for the block that holds p. The address 0 is accepted.
func (f *Allocator) RecordStream(p device.Ptr, id device.StreamID) error {
	b := f.Lookup(p)
	if b.Size() == 0 && p != 0 {
		return fmt.Errorf("streamalloc: %w holds %v", ErrNoBlock, p)
	}
	on, err := f.begin(id)
	if err != nil {
		return err
	}
	defer on.end()
	return f.alloc.RecordStream(b, on.Stream)
}

// Resize is [alloc.Allocator.Resize] for the block that starts at p, and returns its new address. After an error it is still at p.
// If the block's stream is transient, Resize waits for the whole device, and has finished when it returns.
func (f *Allocator) Resize(p device.Ptr, size device.Size) (device.Ptr, error) {
	if size == 0 {
		return 0, fmt.Errorf("streamalloc: %w: a block cannot be resized to zero bytes: free it", alloc.ErrInvalid)
	}
	e, found := f.blocks.remove(p)
	if !found {
		return 0, noBlockError(p)
	}
	defer func() { f.blocks.add(e) }()
	if e.moved {
		if err := friend.Of(e.stream.Stream).AwaitWork(); err != nil {
			return 0, fmt.Errorf("streamalloc: resizing: %w", err)
		}
	}
	resized, err := f.alloc.Resize(e.Block, size)
	if err != nil {
		return 0, err
	}
	e.Block = resized
	if e.moved = e.moved || e.stream.isTransient(); e.moved {
		f.finishMove(e)
	}
	return resized.Ptr(), nil
}

// finishMove makes a block that has been resized on the default stream ready for its own stream again.
// The old address is gone by now, so Resize cannot fail any more, and an error is only logged.
func (f *Allocator) finishMove(e entry) {
	err := errors.Join(f.alloc.RecordStream(e.Block, e.stream.Stream), f.Synchronize(0))
	if err != nil {
		f.alloc.Logger().Error("a resized block may not be ready", "block", e.Block, "error", err)
	}
}

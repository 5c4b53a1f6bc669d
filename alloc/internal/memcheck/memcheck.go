// Package memcheck finds stray writes to device memory, for debug mode.
//
// Each block is followed by guard bytes, which show an overrun. A freed block goes through these steps:
//
//  1. It waits until the work that uses it has ended.
//  2. Its guard is read, and it is filled with poison.
//  3. It stays in quarantine, while newer blocks push it towards the exit.
//  4. Its poison is read, which shows a write after the free.
//  5. Its hold is released, and the allocator can reuse it.
//
// So no work of the program's is under way on memory that the checker touches, and the checker can
// do everything on one stream of its own. It releases no hold while that stream may still be writing.
package memcheck

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

const (
	// LeastGuard is added to each request. It is one unit of alignment, the least that the allocator can add.
	LeastGuard device.Size = 512
	// MostGuard bounds the guard where rounding has left more room, since an overrun starts at the block's end.
	MostGuard = 4 * device.KiB

	guardByte  = 0xa5 // It is unlike the zeros and small integers that stray writes mostly carry.
	poisonByte = 0xff // It makes a NaN in every floating-point type, so a read after the free shows in the results.

	// QuarantineBlocks and quarantineBytes bound the memory that debug mode keeps out
	// of use. The block that was freed last stays in quarantine whatever its size.
	QuarantineBlocks = 1024
	quarantineBytes  = 256 * device.MiB

	// readChunk bounds the Go memory that reading a block takes.
	readChunk = 4 * device.MiB
	// syncTries is how often a wait that fails at once is made again, since every hold stays until one has worked.
	syncTries = 5
)

// Block is memory to check. T is what the caller wants to know of it in a finding.
type Block[T any] struct {
	Addr        device.Ptr
	Size, Guard device.Size // The guard follows the block.
	Info        T
}

// Freed is a block that the program has freed.
type Freed[T any] struct {
	// Block returns the block, or false if there is nothing to check in it. The checker calls it once the work has ended.
	Block func() (Block[T], bool)
	// Work is the uses that must end first.
	Work *fence.Uses
	// Hold keeps the block from being reused. The checker releases it.
	Hold *fence.Hold

	block Block[T]
}

// Finding is a stray write, or a check that could not be made.
type Finding[T any] struct {
	Block Block[T]
	Err   error // If it is not nil, the check has failed and the remaining fields mean nothing.

	AfterFree bool        // The write came after the free. Otherwise it is an overrun.
	Offset    device.Size // This is the first wrong byte, counted from the block's start.
	Bytes     device.Size // This many bytes are wrong.
}

// Checker checks the blocks of one device.
type Checker[T any] struct {
	// The lock is held around driver calls. The caller of WriteGuard, CheckGuard and Advance holds it, so
	// that no block is released between its own steps. The other methods take it themselves.
	sync.Mutex

	dev     device.Device
	timeout time.Duration
	stream  device.Stream // It is made on first use.
	writing atomic.Bool   // The wait for a fill has failed, so the fill may still be running.

	waiting, quarantine []*Freed[T] // These are in steps 1 and 3, oldest first.
	quarantined         device.Size
	finished            []*fence.Hold // These are released as soon as the stream is known to be idle.
}

// New returns a checker whose waits for the device have the given timeout.
func New[T any](dev device.Device, timeout time.Duration) *Checker[T] {
	return &Checker[T]{dev: dev, timeout: timeout}
}

// do runs f on the checker's stream, and waits for the stream.
func (c *Checker[T]) do(f func(context.Context) error) error {
	if c.stream == nil {
		stream, err := c.dev.NewStream()
		if err != nil {
			return err
		}
		c.stream = stream
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.timeout)
	defer cancel()
	return errors.Join(f(ctx), c.synchronize(ctx))
}

func (c *Checker[T]) synchronize(ctx context.Context) (err error) {
	for range syncTries {
		err = c.stream.Synchronize(ctx)
		if err == nil {
			break
		}
	}
	c.writing.Store(fence.UnlessFault(err) != nil)
	return err
}

func (c *Checker[T]) fill(addr device.Ptr, value byte, n device.Size) error {
	return c.do(func(context.Context) error { return c.stream.Fill(addr, value, n) })
}

// WriteGuard fills the guard of a live block.
func (c *Checker[T]) WriteGuard(b Block[T]) error {
	if b.Guard == 0 {
		return nil
	}
	return c.fill(b.Addr.Add(b.Size), guardByte, b.Guard)
}

// CheckGuard reads the guard of a block. It returns nil if the guard is intact.
func (c *Checker[T]) CheckGuard(b Block[T]) *Finding[T] {
	return c.compare(Finding[T]{Block: b}, b.Size, guardByte)
}

// compare reads the block from an offset to the end of its guard. It returns the finding, completed, unless every byte is as wanted.
func (c *Checker[T]) compare(f Finding[T], offset device.Size, want byte) *Finding[T] {
	end := f.Block.Size + f.Block.Guard
	if offset == end {
		return nil
	}
	buffer := make([]byte, min(end-offset, readChunk))
	f.Err = c.do(func(ctx context.Context) error {
		for ; offset < end; offset += readChunk {
			chunk := buffer[:min(end-offset, readChunk)]
			if err := c.stream.Download(ctx, chunk, f.Block.Addr.Add(offset)); err != nil {
				return err
			}
			wrong := len(chunk) - bytes.Count(chunk, []byte{want})
			if wrong > 0 && f.Bytes == 0 {
				f.Offset = offset + device.Size(slices.IndexFunc(chunk, func(b byte) bool { return b != want }))
			}
			f.Bytes += device.Size(wrong)
		}
		return nil
	})
	if f.Err == nil && f.Bytes == 0 {
		return nil
	}
	return &f
}

// Add takes in a freed block. Advance then moves it through the steps.
func (c *Checker[T]) Add(f *Freed[T]) {
	c.Lock()
	defer c.Unlock()
	c.waiting = append(c.waiting, f)
}

// Advance moves every freed block on as far as it can go, and leaves at most keep blocks in quarantine. It calls report with each finding.
func (c *Checker[T]) Advance(keep int, report func(*Finding[T])) {
	// The polls come first and change nothing, because a hold's callback may panic.
	for _, f := range c.waiting {
		f.Work.Poll(new(wait.Blockers))
	}
	c.waiting = slices.DeleteFunc(c.waiting, func(f *Freed[T]) bool {
		ended := f.Work.Ended()
		if ended && !c.poison(f, report) {
			c.finished = append(c.finished, f.Hold)
		}
		return ended
	})
	for len(c.quarantine) > keep || len(c.quarantine) > 1 && c.quarantined > quarantineBytes {
		f := c.quarantine[0]
		c.quarantine[0] = nil
		c.quarantine = c.quarantine[1:]
		c.quarantined -= f.block.Size
		if finding := c.compare(Finding[T]{Block: f.block, AfterFree: true}, 0, poisonByte); finding != nil {
			report(finding)
		}
		c.finished = append(c.finished, f.Hold)
	}
	if c.idle() {
		for _, h := range c.finished {
			h.Release()
		}
		c.finished = nil
	}
}

// poison takes step 2, and reports whether the block is in quarantine.
func (c *Checker[T]) poison(f *Freed[T], report func(*Finding[T])) bool {
	b, ok := f.Block()
	if !ok || f.Work.Tainted() { // A peer may still write to a tainted block.
		return false
	}
	if finding := c.CheckGuard(b); finding != nil {
		report(finding)
	}
	if err := c.fill(b.Addr, poisonByte, b.Size+b.Guard); err != nil {
		report(&Finding[T]{Block: b, Err: err})
		return false
	}
	f.block = b
	c.quarantine = append(c.quarantine, f)
	c.quarantined += b.Size
	return true
}

// Idle reports whether the checker's stream has no work. If a wait for it has failed, Idle asks once more, briefly.
func (c *Checker[T]) Idle() bool {
	c.Lock()
	defer c.Unlock()
	return c.idle()
}

func (c *Checker[T]) idle() bool {
	if c.writing.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
		defer cancel()
		_ = c.synchronize(ctx) // It leaves the outcome in c.writing.
	}
	return !c.writing.Load()
}

// Close destroys the checker's stream, unless a fill may still be running on it. It can be called again.
func (c *Checker[T]) Close() error {
	c.Lock()
	defer c.Unlock()
	if c.stream == nil || c.writing.Load() {
		return nil
	}
	err := fence.UnlessFault(c.stream.Close())
	if err == nil {
		c.stream = nil
	}
	return err
}

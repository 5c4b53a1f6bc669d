// Package hostcopy keeps ranges of device memory in pinned host memory while their pool is paused.
//
// The host memory is mapped for the purpose and is not cached, because it is large and the host should
// have it back. The copies run on a stream of their own, so that no work of the program's is in their way.
package hostcopy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

// largestChunk bounds one allocation of host memory, unless a single range is larger.
// A host may be unable to pin tens of gigabytes in one piece.
const largestChunk = device.GiB

// Range is device memory to keep.
type Range struct {
	Segment uint64 // This identifies the segment that the range is in.
	Addr    device.Ptr
	Size    device.Size

	host device.Ptr
}

// Copy is the saved contents of one pool. It is not safe for concurrent use.
type Copy struct {
	dev     device.Device
	timeout time.Duration
	pinner  device.Pinner
	stream  device.Stream
	running bool
	chunks  []device.Ptr
	ranges  []Range
}

// New returns an empty Copy. The timeout bounds each wait whose context has no deadline.
func New(dev device.Device, timeout time.Duration) *Copy { return &Copy{dev: dev, timeout: timeout} }

// Size returns the bytes that have been saved.
func (c *Copy) Size() (sum device.Size) {
	for _, r := range c.ranges {
		sum += r.Size
	}
	return sum
}

// Running reports whether copies may still be running. While they are, the device memory must stay mapped.
func (c *Copy) Running() bool { return c.running }

// Save copies the ranges to the host, and waits for that. Whether or not it fails, Discard must follow.
func (c *Copy) Save(ctx context.Context, ranges []Range) error {
	if len(ranges) == 0 {
		return nil
	}
	pinner, ok := c.dev.(device.Pinner)
	if !ok {
		return fmt.Errorf("keeping the contents: %w", errors.ErrUnsupported)
	}
	stream, err := c.dev.NewStream()
	if err != nil {
		return err
	}
	c.pinner, c.stream, c.ranges = pinner, stream, ranges
	c.running = true
	for len(ranges) > 0 {
		count, size := 1, ranges[0].Size
		for count < len(ranges) && size+ranges[count].Size <= largestChunk {
			size += ranges[count].Size
			count++
		}
		if err := c.saveChunk(ranges[:count], size); err != nil {
			return err
		}
		ranges = ranges[count:]
	}
	return c.Wait(ctx)
}

// saveChunk enqueues the copies of ranges that have the given size in all.
func (c *Copy) saveChunk(ranges []Range, size device.Size) error {
	at, err := c.pinner.MapHost(size.RoundUp(c.dev.Info().Granularity))
	if err != nil {
		return fmt.Errorf("keeping %v on the host: %w", c.Size(), err)
	}
	c.chunks = append(c.chunks, at)
	for i := range ranges {
		r := &ranges[i]
		r.host = at
		if err := c.stream.Copy(r.host, r.Addr, r.Size); err != nil {
			return err
		}
		at = at.Add(r.Size)
	}
	return nil
}

// Load copies back the ranges of the segments that still exist, and waits for that.
func (c *Copy) Load(ctx context.Context, exists map[uint64]bool) error {
	for _, r := range c.ranges {
		if !exists[r.Segment] {
			continue
		}
		c.running = true
		if err := c.stream.Copy(r.Addr, r.host, r.Size); err != nil {
			return err
		}
	}
	return c.Wait(ctx)
}

// Wait waits for the copies that may be running.
func (c *Copy) Wait(ctx context.Context) error {
	if !c.running {
		return nil
	}
	ctx, cancel := poll.Bounded(ctx, c.timeout)
	defer cancel()
	err := c.stream.Synchronize(ctx)
	c.running = fence.UnlessFault(err) != nil // A dead stream touches no memory any more.
	return err
}

// Discard gives the host memory and the stream back. After an error it can be called again.
func (c *Copy) Discard(ctx context.Context) error {
	if c.stream != nil {
		if err := fence.UnlessFault(c.Wait(ctx)); err != nil {
			return err
		}
		if err := fence.UnlessFault(c.stream.Close()); err != nil {
			return err
		}
		c.stream = nil
	}
	var errs []error
	c.chunks = slices.DeleteFunc(c.chunks, func(p device.Ptr) bool {
		err := c.pinner.UnmapHost(p)
		errs = append(errs, err)
		return err == nil
	})
	return errors.Join(errs...)
}

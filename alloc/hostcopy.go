package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// hostChunk bounds one allocation of a host copy, unless a single range is larger.
const hostChunk = device.GiB

// savedRange is live memory of a paused pool.
type savedRange struct {
	seg       *segment
	ptr, host device.Ptr
	size      device.Size
}

// hostCopy holds ranges in pinned host memory. It is mapped for the purpose, and
// not cached: it is large, and the host should have it back.
type hostCopy struct {
	alloc   *Allocator
	pinner  device.Pinner
	stream  device.Stream // its own, so that no work of the program's is in the way
	copying bool          // the stream may have work
	chunks  []device.Ptr
	ranges  []savedRange
}

func (c *hostCopy) size() (sum device.Size) {
	for _, r := range c.ranges {
		sum += r.size
	}
	return sum
}

// save copies the ranges out. Whether or not it fails, discard must follow.
func (c *hostCopy) save(ctx context.Context, ranges []savedRange) error {
	if len(ranges) == 0 {
		return nil
	}
	dev := c.alloc.dev
	var ok bool
	if c.pinner, ok = dev.(device.Pinner); !ok {
		return fmt.Errorf("keeping the contents: %w", errors.ErrUnsupported)
	}
	stream, err := dev.NewStream()
	if err != nil {
		return err
	}
	c.stream, c.copying = stream, true
	for c.ranges = ranges; len(ranges) > 0; {
		count, size := 1, ranges[0].size
		for ; count < len(ranges) && size+ranges[count].size <= hostChunk; count++ {
			size += ranges[count].size
		}
		at, err := c.pinner.MapHost(size.RoundUp(dev.Info().Granularity))
		if err != nil {
			return fmt.Errorf("keeping %v on the host: %w", c.size(), err)
		}
		c.chunks = append(c.chunks, at)
		for i := range count {
			r := &ranges[i]
			if r.host, at = at, at.Add(r.size); err == nil {
				err = c.stream.Copy(r.host, r.ptr, r.size)
			}
		}
		if err != nil {
			return err
		}
		ranges = ranges[count:]
	}
	return c.settle(ctx)
}

// load copies back the ranges that are in the given segments.
func (c *hostCopy) load(ctx context.Context, segments []*segment) error {
	wanted := map[*segment]bool{}
	for _, seg := range segments {
		wanted[seg] = true
	}
	for _, r := range c.ranges {
		if wanted[r.seg] {
			c.copying = true
			if err := c.stream.Copy(r.ptr, r.host, r.size); err != nil {
				return err
			}
		}
	}
	return c.settle(ctx)
}

// settle waits for the copies.
func (c *hostCopy) settle(ctx context.Context) error {
	if !c.copying {
		return nil
	}
	ctx, cancel := c.alloc.bounded(ctx)
	defer cancel()
	err := c.stream.Synchronize(ctx)
	c.copying = err != nil && !errors.Is(err, device.ErrFault) // a dead stream touches nothing more
	return err
}

// discard gives everything back. If it fails, it can be called again.
func (c *hostCopy) discard(ctx context.Context) error {
	if c.stream != nil {
		if err := unlessFault(c.settle(ctx)); err != nil {
			return err
		}
		if err := unlessFault(c.stream.Close()); err != nil {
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

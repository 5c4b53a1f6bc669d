package comm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
)

// RegisterWindows makes a window of each segment that a lockstep pool has now. Every rank calls it, with its own such pool.
// Windows let NCCL use its symmetric kernels, and with [CopyEngines], its collectives that need no kernel. It reports
// false where the engine has no windows. The pool is registered in the ordinary way in any case, as by [Comm.AddPool].
//
// In a collective on a window, every rank must pass blocks at the same place in its pool. NCCL does not check that, and
// a check would cost an exchange between the hosts in each call. Package local does check it, so try the program there first.
//
// A segment loses its window when it
// is released or paused. Call RegisterWindows again after the pool has grown or resumed.
// If the ranks' pools differ, each gets an error, and no window is made.
func (c *Comm) RegisterWindows(ctx context.Context, p *alloc.Pool) (bool, error) {
	if p == nil || !p.IsLockstep() {
		return false, c.named(invalid("windows need a lockstep pool"))
	}
	if err := c.AddPool(ctx, p); err != nil {
		return false, err
	}
	if c.features.RegisterWindow == nil || c.features.Registration == RegisterNothing {
		return false, nil
	}
	segments := c.segmentsIn(p)
	if err := c.checkSameSizes(ctx, p, segments); err != nil {
		return false, err
	}
	g, err := c.Lock(ctx) // The watchdog times the hold, and so a rank that never comes.
	if err != nil {
		return false, err
	}
	made, err := c.registerWindows(ctx, p, segments)
	c.fail(err) // The other ranks are waiting for this one.
	_, unlockErr := g.Unlock()
	if err = cmp.Or(unlockErr, c.named(err)); err != nil {
		return false, err
	}
	return made, nil
}

// segmentsIn returns a pool's registered segments, oldest first.
func (c *Comm) segmentsIn(p *alloc.Pool) []alloc.Segment {
	return slices.DeleteFunc(c.Segments(), func(seg alloc.Segment) bool { return seg.Pool != p.Name() })
}

func (c *Comm) checkSameSizes(ctx context.Context, p *alloc.Pool, segments []alloc.Segment) error {
	var sizes []byte
	for _, seg := range segments {
		sizes = binary.AppendVarint(sizes, int64(seg.Size))
	}
	all, err := c.tellAll(ctx, "windows", sizes)
	if other := slices.IndexFunc(all, func(theirs []byte) bool { return !bytes.Equal(theirs, sizes) }); other >= 0 {
		return c.named(invalid("pool %q has other segments than rank %d's; the ranks must make the same allocations in it", p.Name(), other))
	}
	return err
}

// registerWindows needs the attachment's lock, which keeps the segments mapped.
func (c *Comm) registerWindows(ctx context.Context, p *alloc.Pool, segments []alloc.Segment) (bool, error) {
	if !slices.Equal(segments, c.segmentsIn(p)) {
		return false, invalid("pool %q has changed while its windows were being made", p.Name())
	}
	for _, seg := range segments {
		made, err := c.features.RegisterWindow(ctx, seg)
		if err != nil {
			return false, fmt.Errorf("making a window of %v: %w", seg, err)
		}
		if !made {
			return false, nil
		}
	}
	return len(segments) > 0, nil
}

package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// wholeSegment is the size of the blocks that get a segment each.
const wholeSegment = 12 * device.MiB

// seedingCases attaches a communicator to an allocator with many segments, while another goroutine
// allocates. It is always on sim: a GPU would take seconds to map them, and may not have the room.
func (s *session) seedingCases() {
	fill := func(o *ours) error { return o.mapSegments(s.segments) }
	for _, work := range []string{"hit", "miss"} {
		name := fmt.Sprintf("Seeding/segments=%d/work=%s", s.segments, work)
		with(s, name, []candidate[*ours]{variant("backend=sim", segalloc.Sim, fill)}, func(g group[*ours]) {
			g.turns(name, s.count, func(r *runner[*ours]) (sample, error) { return r.it.seed(s.segments, work == "miss") })
		})
	}
}

func (o *ours) mapSegments(n int) (err error) {
	o.unsplit, err = o.NewPool("unsplit", alloc.NoSplit())
	for i := 0; i < n && err == nil; i++ {
		_, err = o.unsplit.Alloc(wholeSegment, nil)
	}
	return err
}

// seed times one attachment to so many segments. Meanwhile another goroutine makes
// cached pairs, or allocations that each map a segment, up to as many again.
func (o *ours) seed(segments int, miss bool) (sample, error) {
	held := make([]alloc.Block, 0, segments)
	streams := []*alloc.Stream{o.DefaultStream()}
	operation := func() error {
		if !miss {
			return runPairs(o.Allocator, smallSize, streams, nil, 1)
		}
		b, err := o.unsplit.Alloc(wholeSegment, nil)
		held = append(held, b)
		return err
	}
	var (
		arrived  atomic.Int64
		seeded   atomic.Bool
		wg       sync.WaitGroup
		done     int           // This counts the operations that ended before the seeding did.
		worst    time.Duration // This is the slowest operation, including the one under way when the seeding ended.
		otherErr = operation() // The first operation fills the cache.
	)
	wg.Go(func() {
		barrier(&arrived, 2)
		start, last := time.Now(), time.Duration(0)
		for otherErr == nil && len(held) < segments {
			otherErr = operation()
			now := time.Since(start)
			if worst, last = max(worst, now-last), now; seeded.Load() {
				return
			}
			done++
		}
	})
	barrier(&arrived, 2)
	start := time.Now()
	c, err := o.attach()
	elapsed := time.Since(start)
	seeded.Store(true)
	wg.Wait()
	if err != nil {
		return sample{}, err
	}
	if n := len(c.Segments()); n < segments {
		err = fmt.Errorf("only %d of %d segments were registered", n, segments)
	}
	err = errors.Join(err, otherErr, c.Close(context.Background()))
	for _, b := range held {
		err = errors.Join(err, o.Free(b))
	}
	got := timing(reading{Ops: 1, Elapsed: elapsed}, metric{float64(done), "ops-meanwhile"}, metric{float64(worst), "worst-ns"})
	return got, errors.Join(err, o.EmptyCache())
}

package main

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

const (
	churned    = 1000    // So many blocks are replaced again and again.
	churnSteps = 1 << 15 // after so many, the steps repeat
)

// layout says where the churned blocks start among those that stay: how many of
// those come before the i-th.
type layout func(i, staying int) int

func adjacent(_, staying int) int  { return staying / 2 }
func scattered(i, staying int) int { return staying * (2*i + 1) / (2 * churned) }

// churner replaces one of its blocks after another, each with one of a new size. The steps
// are the same in every churner. All blocks are small, so all share one kind of segment.
type churner struct {
	*ours
	blocks    [churned]alloc.Block
	steps     [churnSteps]churnStep
	next      int
	heapBytes float64 // Each live block takes so many bytes of Go's heap.
}

type churnStep struct{ slot, size int32 }

// mixedSize returns a size from 512 bytes to most, evenly over the powers of two.
func mixedSize(random *rand.Rand, most device.Size) device.Size {
	return device.Size(512 * math.Pow(float64(most)/512, random.Float64()))
}

func openChurner(backend segalloc.Backend, staying int, before layout) (*churner, error) {
	o, err := openOurs(backend)
	if err != nil {
		return nil, err
	}
	c := &churner{ours: o}
	if err := c.fill(staying, before); err != nil {
		return nil, errors.Join(err, o.close())
	}
	return c, nil
}

func (c *churner) fill(staying int, before layout) (err error) {
	const mostChurned, mostStaying = 256 * device.KiB, 2 * device.KiB
	random, others := rand.New(rand.NewPCG(1, 1)), rand.New(rand.NewPCG(2, 2))
	for i := range c.steps {
		c.steps[i] = churnStep{random.Int32N(churned), int32(mixedSize(random, mostChurned))}
	}
	empty := goHeap()
	for placed, stayed := 0, 0; err == nil && placed+stayed < churned+staying; {
		if placed < churned && stayed >= before(placed, staying) {
			c.blocks[placed], err = c.Alloc(mixedSize(random, mostChurned), nil)
			placed++
		} else {
			_, err = c.Alloc(mixedSize(others, mostStaying), nil) // Close frees it
			stayed++
		}
	}
	if err == nil {
		_, err = c.churn(churnSteps)
	}
	c.heapBytes = (goHeap() - empty) / float64(churned+staying)
	return err
}

// goHeap returns the bytes that are reachable.
func goHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// churn times n steps, each a free and an allocation.
func (c *churner) churn(n int) (reading, error) {
	a, start := c.Allocator, time.Now()
	for range n {
		step := c.steps[c.next%churnSteps]
		c.next++
		err := a.Free(c.blocks[step.slot])
		if err == nil {
			c.blocks[step.slot], err = a.Alloc(device.Size(step.size), nil)
		}
		if err != nil {
			return reading{}, err
		}
	}
	return reading{Ops: n, Elapsed: time.Since(start)}, nil
}

func (s *session) churnCases() {
	among := func(key string, staying int, before layout) candidate[*churner] {
		return candidate[*churner]{fmt.Sprintf("among=%d/layout=%s/%s", staying, key, label(lean)), func() (*churner, error) {
			return openChurner(s.backend, staying, before)
		}}
	}
	all := []candidate[*churner]{among("alone", 0, adjacent), among("adjacent", s.live, adjacent), among("scattered", s.live, scattered)}
	with(s, "Churn", all, func(g group[*churner]) {
		g.turns("Churn", s.count, func(r *runner[*churner]) (sample, error) {
			got, err := r.paced(s.benchtime, (*churner).churn)
			return timing(got, metric{r.it.heapBytes, "B/block"}), err
		})
	})
}

package main

import (
	"fmt"
	"strings"

	"github.com/segalloc/segalloc/device"
)

// The sizes of a block, one for each of the allocators' two kinds of segment.
const (
	smallSize = 4 * device.KiB
	largeSize = 64 * device.MiB
)

// widest is the most goroutines, and the most streams, that any case has.
const widest = 16

func sizeKey(size device.Size) string { return "size=" + strings.ReplaceAll(size.String(), " ", "") }

// onAStreamEach is the cached pair of small blocks.
func onAStreamEach(goroutines int) pairJob {
	return pairJob{goroutines: goroutines, streams: goroutines, size: smallSize}
}

func (job pairJob) run(c contender, n int) (reading, error) { return c.pairs(job, n) }

// pairCases times an allocation and its free, in each arrangement of goroutines and streams.
func (s *session) pairCases() {
	all := s.candidates(lean, pytorch, expandable, driverPool, driverRaw)
	pair := func(job pairJob) {
		compare(s, fmt.Sprintf("Pair/%s/goroutines=%d", sizeKey(job.size), job.goroutines), all, job.run)
	}
	for n := 1; n <= widest; n *= 2 {
		pair(onAStreamEach(n))
	}
	pair(pairJob{goroutines: 1, streams: 1, size: largeSize})
	compare(s, "TwoBlocks", all, pairJob{goroutines: 1, streams: 1, size: smallSize, two: true}.run)
	compare(s, fmt.Sprint("RoundStreams/streams=", widest), all, pairJob{goroutines: 1, streams: widest, size: smallSize}.run)
	compare(s, fmt.Sprint("OneStream/goroutines=", widest), all, pairJob{goroutines: widest, streams: 1, size: smallSize}.run)
	for _, size := range []device.Size{smallSize, largeSize} {
		compare(s, "CrossStream/"+sizeKey(size), all, pairJob{goroutines: 1, streams: 1, size: size, cross: true}.run)
	}

	for _, size := range []device.Size{smallSize, largeSize} {
		name := "FirstBlock/" + sizeKey(size)
		with(s, name, all, func(g group[contender]) {
			g.turns(name, s.count, func(r *runner[contender]) (sample, error) {
				got, err := r.it.firstBlock(size)
				return timing(got), err
			})
		})
	}
}

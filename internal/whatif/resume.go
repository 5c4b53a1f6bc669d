package whatif

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// resume writes the calls that lay out the cache as it was when the trace began, and returns the
// slot of each block that they leave. Each segment is made and filled to its end, so that the
// next one's blocks cannot go in it. The fillers are freed when all are in place.
func (s *Script) resume(t *timeline.Timeline) map[device.Ptr]int32 {
	slots := map[device.Ptr]int32{}
	var fillers []op
	for _, seg := range t.At(0) {
		r := Request{Stream: seg.Stream, Pool: timeline.PoolOf(&seg)}
		if s.fixed[r.Pool] {
			continue
		}
		take := func(size device.Size) op {
			r.Size = size
			o := s.allocation(0, r)
			s.start = append(s.start, o)
			return op{kind: opFree, slot: o.slot}
		}
		if !seg.Small {
			whole := take(seg.Size)
			s.start = append(s.start, whole)
		}
		for i, b := range seg.Blocks {
			switch {
			case b.State != snapshot.Inactive:
				if next := seg.Blocks[min(i+1, len(seg.Blocks)-1)]; !seg.Small && next.State == snapshot.Inactive && next.Size <= largestSmall {
					b.Size += next.Size // too little to have been split off
				}
				slots[b.Addr] = take(b.Size).slot
			case seg.Small:
				for left := min(b.Size, mostSmallFill); left > 0; left -= largestSmall {
					fillers = append(fillers, take(min(left, largestSmall)))
				}
			case b.Size > largestSmall:
				fillers = append(fillers, take(b.Size))
			}
		}
	}
	s.start = append(s.start, fillers...)
	return slots
}

// mostSmallFill bounds the fillers for one gap among small blocks, which only expandable segments have more than 2 MiB of.
const mostSmallFill = 16 * largestSmall

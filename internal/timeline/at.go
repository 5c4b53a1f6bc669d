package timeline

import (
	"cmp"
	"iter"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Live yields the blocks that are allocated or pending at a moment, oldest first.
func (t *Timeline) Live(m Moment) iter.Seq[*Block] {
	return func(yield func(*Block) bool) {
		for i := 0; i < len(t.Blocks) && t.Blocks[i].From <= m; i++ {
			if b := &t.Blocks[i]; m < b.Until && !yield(b) {
				return
			}
		}
	}
}

// AllocatedBetween yields the blocks that were allocated from one moment to another, both included, oldest first.
func (t *Timeline) AllocatedBetween(from, to Moment) iter.Seq[*Block] {
	return func(yield func(*Block) bool) {
		i, _ := slices.BinarySearchFunc(t.Blocks, from, func(b Block, m Moment) int { return cmp.Compare(b.From, m) })
		for i < len(t.Blocks) && t.Blocks[i].From <= to && yield(&t.Blocks[i]) {
			i++
		}
	}
}

// AllocationsBy returns the number of blocks that had been allocated by a moment, whether or not they were freed.
func (t *Timeline) AllocationsBy(m Moment) int {
	n, _ := slices.BinarySearchFunc(t.Blocks, m+1, func(b Block, m Moment) int { return cmp.Compare(b.From, m) })
	return n
}

// Turnover returns the bytes that the trace allocated up to a moment, whether or not they were freed.
func (t *Timeline) Turnover(end Moment) (sum device.Size) {
	for b := range t.AllocatedBetween(1, end) {
		sum += b.Size
	}
	return sum
}

// At returns the segments at a moment, by address, with their holders and with blocks that tile them.
// Blocks that lie in no segment are left out. The result must not be changed.
func (t *Timeline) At(m Moment) []snapshot.Segment {
	if m >= t.Now() && len(t.final) > 0 {
		return t.final
	}
	m = min(m, t.Now())
	segments := t.runs(m)
	t.setHolders(segments, m)
	blocks := slices.SortedStableFunc(t.Live(m), func(x, y *Block) int { return cmp.Compare(x.Addr, y.Addr) })
	for i := range segments {
		s := &segments[i]
		next, end := s.Addr, s.Addr.Add(s.Size)
		freeUpTo := func(p device.Ptr) {
			if p > next {
				s.Blocks = append(s.Blocks, snapshot.Block{Addr: next, Size: device.Size(p - next)})
			}
		}
		for ; len(blocks) > 0 && blocks[0].Addr < end; blocks = blocks[1:] {
			if b := blocks[0]; b.Addr >= next && b.Size > 0 {
				freeUpTo(b.Addr)
				size := min(b.Size, device.Size(end-b.Addr))
				s.Blocks = append(s.Blocks, snapshot.Block{
					Addr: b.Addr, Size: size, Requested: b.Requested, State: b.State(m), Label: b.Label, Stack: b.Stack,
				})
				next = b.Addr.Add(size)
			}
		}
		freeUpTo(end)
	}
	return segments
}

// runs returns the spans that are mapped at m, with neighbouring pages joined.
func (t *Timeline) runs(m Moment) []snapshot.Segment {
	var mapped []snapshot.Segment
	for i := range t.Spans {
		if s := &t.Spans[i]; s.From <= m && m < s.Until {
			mapped = append(mapped, s.Segment)
		}
	}
	slices.SortFunc(mapped, func(x, y snapshot.Segment) int { return cmp.Compare(x.Addr, y.Addr) })
	joined := mapped[:0]
	for _, s := range mapped {
		if len(joined) > 0 {
			if last := &joined[len(joined)-1]; last.Expandable && s.Expandable && last.Stream == s.Stream && last.Addr.Add(last.Size) == s.Addr {
				last.Size += s.Size
				continue
			}
		}
		joined = append(joined, s)
	}
	return joined
}

package timeline

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

// ReservedForTrace is Reserved without the cache that earlier work left and that the traced work had no use for:
// the segments that were idle when the trace began, and that none of its blocks was placed in. The result must not be changed.
func (t *Timeline) ReservedForTrace() []device.Size {
	if t.Reserved[0] == 0 {
		return t.Reserved
	}
	var unused []*Span
	for i := 0; i < len(t.Spans) && t.Spans[i].From == 0; i++ {
		unused = append(unused, &t.Spans[i])
	}
	// The spans of one moment are in the order of their addresses. A later segment may have the address of one that is gone.
	used := map[*Span]bool{}
	for i := range t.Blocks {
		b := &t.Blocks[i]
		j, _ := slices.BinarySearchFunc(unused, b.Addr, func(s *Span, p device.Ptr) int {
			if s.Addr.Add(s.Size) <= p {
				return -1
			}
			return 1
		})
		if j < len(unused) && unused[j].Addr < b.Addr.Add(b.Size) && b.From < unused[j].Until {
			used[unused[j]] = true
		}
	}

	released := make([]device.Size, t.never()+1)
	var idle device.Size
	for _, s := range unused {
		if !used[s] {
			idle += s.Size
			released[s.Until] += s.Size
		}
	}
	reserved := slices.Clone(t.Reserved)
	for m := range reserved {
		idle -= released[m]
		reserved[m] -= idle
	}
	// Pages go a few at a time, from a span whose other pages are in use. None that go before the first allocation were used.
	first := t.Now()
	for b := range t.AllocatedBetween(1, t.Now()) {
		first = b.From
		break
	}
	for m := first - 1; m >= 0; m-- {
		reserved[m] = min(reserved[m], reserved[m+1])
	}
	return reserved
}

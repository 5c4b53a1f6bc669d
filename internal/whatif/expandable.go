package whatif

import (
	"cmp"

	"github.com/google/btree"

	"github.com/segalloc/segalloc/device"
)

// PyTorch's sizes.
const (
	alignment    = 512
	largestSmall = device.MiB      // requests up to this have pages and segments of their own
	page         = 2 * device.MiB  // of those
	largePage    = 20 * device.MiB // of the rest; and the segment that requests under half of it share
)

// Small reports whether PyTorch serves a request from its small segments.
func Small(size device.Size) bool { return size <= largestSmall }

// SegmentFor returns the size of the segment that PyTorch, by default, would make for a request.
func SegmentFor(size device.Size) device.Size {
	switch size = size.RoundUp(alignment); {
	case size <= largestSmall:
		return page
	case size < largePage/2:
		return largePage
	}
	return size.RoundUp(page)
}

// expandable models PyTorch's expandable segments. Each stream has one range of addresses for
// small requests and one for large. A request takes the best fit among the free pieces; if there
// is none, pages are mapped at the lowest place where it fits. Pages are unmapped only when the
// cache is emptied, which a shortage does.
type expandable struct {
	arenas      []*arena // two for each stream, made when first used
	blocks      []*piece
	largePage   device.Size
	limit       Limit
	total, peak device.Size
}

type arena struct {
	page           device.Size
	free, unmapped *btree.BTreeG[*piece] // by size, and by offset
}

// piece is a part of an arena: in use, free, or unmapped.
type piece struct {
	arena        *arena
	offset, size device.Size
	prev, next   *piece
	used, mapped bool
}

func newExpandable(s *Script, t Tuning, limit Limit) *expandable {
	return &expandable{arenas: make([]*arena, 2*len(s.streams)), blocks: make([]*piece, s.slots), largePage: t.largePage(), limit: limit}
}

func (x *expandable) arenaFor(stream uint16, size device.Size) *arena {
	i, pageSize := 2*int(stream), page
	if size > largestSmall {
		i, pageSize = i+1, x.largePage
	}
	if x.arenas[i] == nil {
		const degree = 16
		a := &arena{
			page: pageSize,
			free: btree.NewG(degree, func(p, q *piece) bool {
				return cmp.Or(cmp.Compare(p.size, q.size), cmp.Compare(p.offset, q.offset)) < 0
			}),
			unmapped: btree.NewG(degree, func(p, q *piece) bool { return p.offset < q.offset }),
		}
		a.unmapped.ReplaceOrInsert(&piece{arena: a, size: device.Size(capacity).RoundUp(pageSize)})
		x.arenas[i] = a
	}
	return x.arenas[i]
}

func (x *expandable) alloc(o op) (bool, error) {
	if o.size == 0 {
		return true, nil
	}
	size := o.size.RoundUp(alignment)
	a := x.arenaFor(o.stream, size)
	p := a.bestFit(size)
	if p == nil {
		p = x.grow(a, size)
	}
	if p == nil {
		x.unmapFree()
		p = x.grow(a, size)
	}
	if p == nil {
		return false, nil
	}
	a.free.Delete(p)
	if p.size > size {
		a.free.ReplaceOrInsert(p.split(size))
	}
	p.used, x.blocks[o.slot] = true, p
	return true, nil
}

// bestFit passes over a piece that could grow, for as long as the next one could not grow as much.
func (a *arena) bestFit(size device.Size) (best *piece) {
	a.free.AscendGreaterOrEqual(&piece{size: size}, func(p *piece) bool {
		if best != nil && p.reach() >= best.reach() {
			return false
		}
		best = p
		return true
	})
	return best
}

func (p *piece) reach() device.Size {
	if p.next != nil && !p.next.mapped {
		return p.size + p.next.size
	}
	return p.size
}

// grow maps pages until there is a free piece of the given size, and returns nil at the limit.
func (x *expandable) grow(a *arena, size device.Size) *piece {
	// A cap is checked against the segment that the default allocator would have made.
	if x.limit.Cap && x.limit.Bytes > 0 && x.total+SegmentFor(size) > x.limit.Bytes {
		return nil
	}
	p := a.lowestRoom(size)
	for p != nil && (!p.mapped || p.size < size) {
		gap, missing := p, size
		if p.mapped {
			gap, missing = p.next, size-p.size
		}
		n := min(missing.RoundUp(a.page), gap.size)
		if x.limit.Bytes > 0 && x.total+n > x.limit.Bytes {
			return nil
		}
		a.unmapped.Delete(gap)
		if gap.size > n {
			a.unmapped.ReplaceOrInsert(gap.split(n))
		}
		x.total += n
		x.peak, gap.mapped = max(x.peak, x.total), true
		p = gap.coalesce()
	}
	return p
}

// lowestRoom returns the start of the first run of unused pieces that takes in unmapped ones and has the size.
func (a *arena) lowestRoom(size device.Size) (start *piece) {
	a.unmapped.Ascend(func(first *piece) bool {
		if first.prev != nil && !first.prev.used {
			first = first.prev
		}
		var room device.Size
		for p := first; p != nil && !p.used && room < size; p = p.next {
			room += p.size
		}
		if room >= size {
			start = first
		}
		return start == nil
	})
	return start
}

// split cuts p to the given size, and returns the rest. Neither may be in a set.
func (p *piece) split(size device.Size) *piece {
	rest := &piece{arena: p.arena, offset: p.offset + size, size: p.size - size, prev: p, next: p.next, mapped: p.mapped}
	if p.next != nil {
		p.next.prev = rest
	}
	p.size, p.next = size, rest
	return rest
}

// coalesce merges an unused piece with the neighbours that are like it, and puts the result in its set.
func (p *piece) coalesce() *piece {
	set := p.arena.unmapped
	if p.mapped {
		set = p.arena.free
	}
	alike := func(q *piece) bool { return q != nil && !q.used && q.mapped == p.mapped }
	if alike(p.prev) {
		set.Delete(p.prev)
		p = p.prev.absorbNext()
	}
	if alike(p.next) {
		set.Delete(p.next)
		p.absorbNext()
	}
	set.ReplaceOrInsert(p)
	return p
}

func (p *piece) absorbNext() *piece {
	p.size += p.next.size
	p.next = p.next.next
	if p.next != nil {
		p.next.prev = p
	}
	return p
}

// unmapFree unmaps the whole pages in every free piece.
func (x *expandable) unmapFree() {
	for _, a := range x.arenas {
		if a == nil {
			continue
		}
		var large []*piece
		a.free.AscendGreaterOrEqual(&piece{size: a.page}, func(p *piece) bool {
			large = append(large, p)
			return true
		})
		for _, p := range large {
			start, end := p.offset.RoundUp(a.page), (p.offset+p.size)/a.page*a.page
			if start >= end {
				continue
			}
			a.free.Delete(p)
			if start > p.offset {
				head := p
				p = head.split(start - head.offset)
				a.free.ReplaceOrInsert(head)
			}
			if p.size > end-start {
				a.free.ReplaceOrInsert(p.split(end - start))
			}
			x.total, p.mapped = x.total-p.size, false
			p.coalesce()
		}
	}
}

func (x *expandable) free(slot int32) error {
	if p := x.blocks[slot]; p != nil {
		p.used, x.blocks[slot] = false, nil
		p.coalesce()
	}
	return nil
}

func (x *expandable) empty() error {
	x.unmapFree()
	return nil
}

func (x *expandable) setLimit(limit device.Size) error {
	x.limit.Bytes = limit
	return nil
}

func (x *expandable) takePeak() (peak device.Size) {
	peak, x.peak = x.peak, x.total
	return peak
}

func (x *expandable) reserved() device.Size { return x.total }
func (x *expandable) close() error          { return nil }

package arena

import "github.com/segalloc/segalloc/device"

// Fragments is a change in the free blocks of the segments that are not idle.
// PyTorch's statistics call those blocks inactive_split.
type Fragments struct {
	Blocks int64
	Bytes  device.Size
}

// Take puts the first size bytes of the free block b in use. The rest becomes a free block
// of its own if it is at least leastRest bytes, and otherwise stays a part of b.
func (a *Arena[B, S]) Take(b *Block[B, S], size, leastRest device.Size) (change Fragments) {
	s := b.segment
	if s.bestFit != nil {
		s.bestFit.remove(b)
	}
	if s.inUse > 0 {
		change = Fragments{-1, -b.size}
	}
	s.inUse++
	b.free = false

	var rest *Block[B, S]
	if restSize := b.size - size; restSize >= leastRest {
		change = Fragments{change.Blocks + 1, change.Bytes + restSize}
		rest = a.splitOff(b, size)
	}
	switch {
	case s.bestFit == nil:
		a.firstFit.shrink(b, rest)
	case rest != nil:
		s.bestFit.insert(rest)
	}
	return change
}

// Split divides b, which is in use in a segment or a range, after size bytes. It returns the rest, which is in use too.
func (a *Arena[B, S]) Split(b *Block[B, S], size device.Size) *Block[B, S] {
	rest := a.splitOff(b, size)
	rest.free = false
	b.segment.inUse++
	return rest
}

// splitOff cuts b down to size bytes, and returns the rest as a free block that is in no index.
func (a *Arena[B, S]) splitOff(b *Block[B, S], size device.Size) *Block[B, S] {
	if a.spare == nil {
		a.addSlab()
	}
	rest := a.newBlock()
	rest.addr, rest.size, rest.segment = b.addr.Add(size), b.size-size, b.segment
	rest.prev, rest.next = b, b.next
	if b.next != nil {
		b.next.prev = rest
	}
	b.size, b.next = size, rest
	return rest
}

// MarkLongLived says that b, which is in use, is expected to keep its segment in use for long.
// If it is the segment's first such block, the segment's bytes beyond uncharged count as waste.
func (a *Arena[B, S]) MarkLongLived(b *Block[B, S], uncharged device.Size) {
	s := b.segment
	if s.longLived == 0 {
		s.waste = max(s.size-uncharged, 0)
		a.waste += s.waste
	}
	s.longLived++
	b.longLived = true
}

// UnmarkLongLived undoes MarkLongLived, if that was called for b.
func (a *Arena[B, S]) UnmarkLongLived(b *Block[B, S]) {
	if s := b.segment; b.longLived {
		b.longLived = false
		s.longLived--
		if s.longLived == 0 {
			a.waste -= s.waste
			s.waste = 0
		}
	}
}

// Waste returns the sum of what MarkLongLived has counted, over the segments that still hold a long-lived block.
func (a *Arena[B, S]) Waste() device.Size { return a.waste }

// Coalesce frees b and joins it with its free neighbours. The caller must not use b afterwards.
func (a *Arena[B, S]) Coalesce(b *Block[B, S]) Fragments {
	s := b.segment
	a.UnmarkLongLived(b)
	s.inUse--
	b.free = true

	change := Fragments{1, b.size}
	if prev := b.prev; prev != nil && prev.free {
		if s.bestFit != nil {
			s.bestFit.remove(prev)
		}
		a.absorbNext(prev)
		b = prev
		change.Blocks--
	}
	if next := b.next; next != nil && next.free {
		if s.bestFit != nil {
			s.bestFit.remove(next)
		}
		a.absorbNext(b)
		change.Blocks--
	}
	if s.bestFit != nil {
		s.bestFit.insert(b)
	} else {
		a.firstFit.extend(b)
	}
	if s.inUse == 0 {
		return Fragments{change.Blocks - 1, change.Bytes - s.size}
	}
	return change
}

// absorbNext extends b over its next neighbour.
func (a *Arena[B, S]) absorbNext(b *Block[B, S]) {
	absorbed := b.next
	b.size += absorbed.size
	b.next = absorbed.next
	if b.next != nil {
		b.next.prev = b
	}
	a.recycle(absorbed)
}

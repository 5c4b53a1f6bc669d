package arena

import (
	"iter"

	"github.com/segalloc/segalloc/alloc/internal/maxtree"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Zones of 1 GiB are the fastest for the few dozen holes of a real workload. A range that gets more than manyHoles
// changes to zones of 64 MiB. A hole is larger than 1 MiB, and so is the block after it, so such a zone has at most 32 holes.
const (
	wideZoneBits   = 30
	narrowZoneBits = 26
	manyHoles      = 128
)

// Range is a large stretch of addresses in which large blocks take the lowest hole that fits. Its blocks' segment has no Data.
//
// The addresses are divided into zones. Each zone has a list of the holes that start in it, and a tree bounds
// the largest hole of each zone. So an operation costs one short list and a logarithm, however many holes there are.
type Range[B, S any] struct {
	arena    *Arena[B, S] // It supplies the structures of the blocks.
	start    device.Ptr
	zones    []*Block[B, S] // Each is a list in the order of addresses, linked by left and right.
	largest  maxtree.Tree
	holes    int
	zoneBits uint8
	blocks   Segment[B, S]
}

// NewRange returns a range that is one free block.
func (a *Arena[B, S]) NewRange(start device.Ptr, size device.Size) *Range[B, S] {
	r := &Range[B, S]{arena: a, start: start, zoneBits: wideZoneBits}
	a.initSegment(&r.blocks, 0, start, size, sizes.Large)
	r.link(r.blocks.first)
	return r
}

// Blocks yields the range's blocks in the order of their addresses.
func (r *Range[B, S]) Blocks() iter.Seq[*Block[B, S]] { return r.blocks.Blocks() }

// Holes returns how many free blocks could hold a large block.
func (r *Range[B, S]) Holes() int { return r.holes }

func (r *Range[B, S]) zoneOf(p device.Ptr) int { return int((p - r.start) >> (r.zoneBits % 64)) }

// FirstFit returns the lowest hole of at least size bytes, or nil.
func (r *Range[B, S]) FirstFit(size device.Size) *Block[B, S] { return r.findFrom(0, size) }

// NextFit returns the next such hole after the given one, or nil.
func (r *Range[B, S]) NextFit(after *Block[B, S], size device.Size) *Block[B, S] {
	for hole := after.right; hole != nil; hole = hole.right {
		if hole.size >= size {
			return hole
		}
	}
	return r.findFrom(r.zoneOf(after.addr)+1, size)
}

// findFrom corrects the bound of each zone that it searches in vain, which spares unlink that work.
func (r *Range[B, S]) findFrom(zone int, size device.Size) *Block[B, S] {
	for zone = r.largest.Next(zone, size); zone >= 0; zone = r.largest.Next(zone+1, size) {
		var largest device.Size
		for hole := r.zones[zone]; hole != nil; hole = hole.right {
			if hole.size >= size {
				return hole
			}
			largest = max(largest, hole.size)
		}
		r.largest.Lower(zone, largest)
	}
	return nil
}

// Take puts the first size bytes of the free block b in use.
func (r *Range[B, S]) Take(b *Block[B, S], size device.Size) {
	r.blocks.inUse++
	b.free = false
	if rest := b.size - size; rest > sizes.LargestSmall && r.zoneOf(b.addr.Add(size)) == r.zoneOf(b.addr) {
		r.replace(b, r.arena.splitOff(b, size))
		return
	}
	r.unlink(b)
	if size < b.size {
		r.link(r.arena.splitOff(b, size))
	}
}

// TakeAt puts size bytes at an address inside a free block in use, and returns them as a block.
func (r *Range[B, S]) TakeAt(hole *Block[B, S], addr device.Ptr, size device.Size) *Block[B, S] {
	b := hole
	if addr > hole.addr {
		r.unlink(hole)
		b = r.arena.splitOff(hole, device.Size(addr-hole.addr))
		r.link(hole)
		r.link(b)
	}
	r.Take(b, size)
	return b
}

// Coalesce frees b and joins it with its free neighbours. The caller must not use b afterwards.
func (r *Range[B, S]) Coalesce(b *Block[B, S]) {
	r.blocks.inUse--
	b.free = true
	linked := false
	if prev := b.prev; prev != nil && prev.free {
		linked = prev.isHole()
		r.arena.absorbNext(prev)
		b = prev
	}
	if next := b.next; next != nil && next.free {
		if !linked && next.isHole() && r.zoneOf(next.addr) == r.zoneOf(b.addr) {
			r.replace(next, b)
			linked = true
		} else {
			r.unlink(next)
		}
		r.arena.absorbNext(b)
	}
	if linked {
		r.largest.Raise(r.zoneOf(b.addr), b.size)
	} else {
		r.link(b)
	}
}

// Join extends b over the next block. Both are in use.
func (r *Range[B, S]) Join(b *Block[B, S]) {
	b.next.free = true
	r.blocks.inUse--
	r.arena.absorbNext(b)
}

// link adds a free block to its zone, if it is a hole.
func (r *Range[B, S]) link(b *Block[B, S]) {
	if !b.isHole() {
		return
	}
	zone := r.zoneOf(b.addr)
	for zone >= len(r.zones) {
		r.zones = append(r.zones, nil)
		r.largest.Append()
	}
	link := &r.zones[zone]
	for *link != nil && (*link).addr < b.addr {
		b.left = *link
		link = &b.left.right
	}
	if next := *link; next != nil {
		b.right = next
		next.left = b
	}
	*link = b
	r.holes++
	r.largest.Raise(zone, b.size)
	if r.holes > manyHoles && r.zoneBits == wideZoneBits {
		r.narrowZones()
	}
}

func (r *Range[B, S]) narrowZones() {
	wide := r.zones
	r.zones, r.largest, r.holes, r.zoneBits = nil, maxtree.Tree{}, 0, narrowZoneBits
	for _, hole := range wide {
		for hole != nil {
			next := hole.right
			hole.left, hole.right = nil, nil
			r.link(hole)
			hole = next
		}
	}
}

// replace puts a hole in the place of its neighbour in the same zone, which spares the walk along the list.
func (r *Range[B, S]) replace(old, b *Block[B, S]) {
	b.left, b.right = old.left, old.right
	old.left, old.right = nil, nil
	if b.left != nil {
		b.left.right = b
	} else {
		r.zones[r.zoneOf(b.addr)] = b
	}
	if b.right != nil {
		b.right.left = b
	}
}

// unlink undoes link.
func (r *Range[B, S]) unlink(b *Block[B, S]) {
	if !b.isHole() {
		return
	}
	if b.left != nil {
		b.left.right = b.right
	} else {
		r.zones[r.zoneOf(b.addr)] = b.right
	}
	if b.right != nil {
		b.right.left = b.left
	}
	b.left, b.right = nil, nil
	r.holes--
}

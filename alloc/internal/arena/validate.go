package arena

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Validate returns an error if the arena's structures disagree with each other.
// The caller lists all of the arena's segments. It looks at every block, and is meant for tests.
func (a *Arena[B, S]) Validate(segments []*Segment[B, S]) error {
	indexed := map[*Block[B, S]]bool{}
	errs := []error{a.firstFit.validate(indexed)}
	for _, index := range append(a.bestFit[:], a.withheld) {
		if index != nil {
			errs = append(errs, index.validate(indexed))
		}
	}
	var waste device.Size
	for _, s := range segments {
		waste += s.waste
		errs = append(errs, s.validate(indexed))
	}
	if len(indexed) > 0 {
		errs = append(errs, fmt.Errorf("%d indexed blocks are in no segment", len(indexed)))
	}
	if waste != a.waste {
		errs = append(errs, fmt.Errorf("the waste is %v, and the segments' adds up to %v", a.waste, waste))
	}
	return errors.Join(errs...)
}

// Validate is [Arena.Validate] for a range.
func (r *Range[B, S]) Validate() error {
	indexed := map[*Block[B, S]]bool{}
	for zone, hole := range r.zones {
		for last := (*Block[B, S])(nil); hole != nil; last, hole = hole, hole.right {
			if r.zoneOf(hole.addr) != zone || hole.left != last || last != nil && last.addr >= hole.addr || hole.size > r.largest.At(zone) {
				return fmt.Errorf("the hole at %v is wrongly listed", hole.addr)
			}
			indexed[hole] = true
		}
	}
	listed := len(indexed)
	if err := r.blocks.validate(indexed); err != nil {
		return err
	}
	if listed != r.holes || len(indexed) > 0 {
		return fmt.Errorf("%d holes are counted and %d are listed, of which %d are not in the range", r.holes, listed, len(indexed))
	}
	return nil
}

// validate deletes the segment's blocks from indexed.
func (s *Segment[B, S]) validate(indexed map[*Block[B, S]]bool) error {
	var prev *Block[B, S]
	var size device.Size
	var inUse, longLived int32
	for b := range s.Blocks() {
		tooSmall := s.bestFit == nil && !b.isHole()
		switch {
		case b.segment != s || b.prev != prev || prev != nil && prev.addr.Add(prev.size) != b.addr:
			return fmt.Errorf("the block at %v is wrongly linked", b.addr)
		case b.free && prev != nil && prev.free:
			return fmt.Errorf("the free block at %v is not joined with the one before it", b.addr)
		case indexed[b] != (b.free && !tooSmall):
			return fmt.Errorf("the block at %v is free: %v, and is indexed: %v", b.addr, b.free, indexed[b])
		}
		if !b.free {
			inUse++
		}
		if b.longLived {
			longLived++
		}
		delete(indexed, b)
		size += b.size
		prev = b
	}
	if size != s.size || inUse != s.inUse || longLived != s.longLived {
		return fmt.Errorf("the blocks of segment %d do not add up to its counts", s.id)
	}
	return nil
}

// validate adds the index's blocks to indexed.
func (x *bestFitIndex[B, S]) validate(indexed map[*Block[B, S]]bool) (err error) {
	var last *Block[B, S]
	var walk func(b, parent *Block[B, S], class sizeClass)
	walk = func(b, parent *Block[B, S], class sizeClass) {
		if b == nil {
			return
		}
		walk(b.left, b, class)
		switch {
		case b.sizeClass != class || classOf(b.size) != class:
			err = fmt.Errorf("the block at %v is in the wrong size class", b.addr)
		case last != nil && !last.before(b):
			err = fmt.Errorf("the block at %v is out of order", b.addr)
		case b.left != nil && !b.inTreap, parent != nil && b.inTreap != parent.inTreap:
			err = fmt.Errorf("the class of the block at %v is neither a list nor a treap", b.addr)
		case parent != nil && b.inTreap && b.priority() > parent.priority():
			err = fmt.Errorf("the block at %v has a higher priority than its parent", b.addr)
		}
		indexed[b] = true
		last = b
		walk(b.right, b, class)
	}
	for class, root := range &x.roots {
		word := x.words[class/64]
		if (root != nil) != (word>>(class%64)&1 == 1) || word != 0 && x.summary>>(class/64)&1 == 0 {
			return fmt.Errorf("the bitmaps are wrong at size class %d", class)
		}
		walk(root, nil, sizeClass(class))
	}
	return err
}

// validate adds the index's blocks to indexed.
func (x *firstFitIndex[B, S]) validate(indexed map[*Block[B, S]]bool) error {
	for slot, s := range x.slots {
		var largest device.Size
		if s != nil {
			for hole := s.holes; hole != nil; hole = hole.right {
				if int(hole.segment.slot) != slot || hole.right != nil && hole.right.addr <= hole.addr {
					return fmt.Errorf("the block at %v is out of order", hole.addr)
				}
				indexed[hole] = true
				largest = max(largest, hole.size)
			}
		}
		if x.largest.At(slot) != largest {
			return fmt.Errorf("the largest free block of slot %d is %v, and is listed as %v", slot, largest, x.largest.At(slot))
		}
	}
	return nil
}

// Package extent maps disjoint address ranges to values, in a B-tree.
package extent

import (
	"iter"

	"github.com/google/btree"

	"github.com/segalloc/segalloc/device"
)

const degree = 16

// Entry is a range and its value.
type Entry[V any] struct {
	Start device.Ptr
	Size  device.Size
	Value V
}

// Map holds ranges that do not overlap. It is not safe for concurrent writes.
type Map[V any] struct {
	tree *btree.BTreeG[Entry[V]]
}

// New returns an empty map.
func New[V any]() Map[V] {
	return Map[V]{btree.NewG(degree, func(a, b Entry[V]) bool { return a.Start < b.Start })}
}

// Len returns the number of ranges.
func (m Map[V]) Len() int { return m.tree.Len() }

// Put adds a range, in place of any with the same start.
func (m Map[V]) Put(start device.Ptr, size device.Size, value V) {
	m.tree.ReplaceOrInsert(Entry[V]{start, size, value})
}

// Get returns the range that starts at start.
func (m Map[V]) Get(start device.Ptr) (Entry[V], bool) {
	return m.tree.Get(Entry[V]{Start: start})
}

// Delete removes and returns the range that starts at start.
func (m Map[V]) Delete(start device.Ptr) (Entry[V], bool) {
	return m.tree.Delete(Entry[V]{Start: start})
}

// Covering returns the one range that holds all n bytes at p.
func (m Map[V]) Covering(p device.Ptr, n device.Size) (found Entry[V], ok bool) {
	m.tree.DescendLessOrEqual(Entry[V]{Start: p}, func(e Entry[V]) bool {
		offset := p - e.Start
		if offset < device.Ptr(e.Size) && n >= 0 && n <= e.Size-device.Size(offset) {
			found, ok = e, true
		}
		return false
	})
	return found, ok
}

// All yields the ranges in address order. The map must not change meanwhile.
func (m Map[V]) All() iter.Seq[Entry[V]] {
	return func(yield func(Entry[V]) bool) { m.tree.Ascend(yield) }
}

// Overlapping returns the ranges that share a byte with the n bytes at p, in address order.
func (m Map[V]) Overlapping(p device.Ptr, n device.Size) (found []Entry[V]) {
	if n <= 0 {
		return nil
	}
	if e, ok := m.Covering(p, 1); ok && e.Start != p {
		found = append(found, e)
	}
	m.tree.AscendGreaterOrEqual(Entry[V]{Start: p}, func(e Entry[V]) bool {
		if e.Start-p >= device.Ptr(n) {
			return false
		}
		found = append(found, e)
		return true
	})
	return found
}

// Cut takes the n bytes at p out of the map. It returns the ranges that they touched,
// as they were, and the parts of those that lie outside, which stay in the map.
func (m Map[V]) Cut(p device.Ptr, n device.Size) (touched, rest []Entry[V]) {
	touched = m.Overlapping(p, n)
	for _, e := range touched {
		m.tree.Delete(e)
		before := device.Size(p - e.Start) // negative if e starts later
		if before > 0 {
			rest = append(rest, Entry[V]{e.Start, before, e.Value})
		}
		if after := e.Size - before - n; after > 0 {
			rest = append(rest, Entry[V]{p.Add(n), after, e.Value})
		}
	}
	for _, e := range rest {
		m.tree.ReplaceOrInsert(e)
	}
	return touched, rest
}

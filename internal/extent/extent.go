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

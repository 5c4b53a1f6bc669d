// Package ordered has a set that keeps its members in the order of a number. The allocator
// uses it where a map would make placement depend on the order of iteration, and where
// a slice would make each removal cost more with thousands of members.
package ordered

import (
	"iter"

	"github.com/google/btree"
)

const degree = 16

// Set holds values under distinct keys. The zero Set is empty. It is not safe for concurrent writes.
type Set[V any] struct{ tree *btree.BTreeG[member[V]] }

type member[V any] struct {
	key   uint64
	value V
}

// Put adds a value, in place of any with the same key.
func (s *Set[V]) Put(key uint64, value V) {
	if s.tree == nil {
		s.tree = btree.NewG(degree, func(x, y member[V]) bool { return x.key < y.key })
	}
	s.tree.ReplaceOrInsert(member[V]{key, value})
}

// Delete removes the value with the given key, if there is one.
func (s *Set[V]) Delete(key uint64) {
	if s.tree != nil {
		s.tree.Delete(member[V]{key: key})
	}
}

// Get returns the value with the given key, or the zero value.
func (s *Set[V]) Get(key uint64) (value V) {
	if s.tree == nil {
		return value
	}
	m, _ := s.tree.Get(member[V]{key: key})
	return m.value
}

// Len returns the number of values.
func (s *Set[V]) Len() int {
	if s.tree == nil {
		return 0
	}
	return s.tree.Len()
}

// All yields the values in the order of their keys. The set must not change meanwhile.
func (s *Set[V]) All() iter.Seq[V] {
	return func(yield func(V) bool) {
		if s.tree != nil {
			s.tree.Ascend(func(m member[V]) bool { return yield(m.value) })
		}
	}
}

// Last returns up to n values, from the highest key down.
func (s *Set[V]) Last(n int) (values []V) {
	if s.tree != nil && n > 0 {
		s.tree.Descend(func(m member[V]) bool {
			values = append(values, m.value)
			return len(values) < n
		})
	}
	return values
}

// Some returns up to n values in the order of their keys. It starts at the given key, and wraps around to the lowest.
func (s *Set[V]) Some(from uint64, n int) (values []V) {
	if s.tree == nil {
		return nil
	}
	add := func(m member[V]) bool {
		if len(values) < n {
			values = append(values, m.value)
		}
		return len(values) < n
	}
	s.tree.AscendGreaterOrEqual(member[V]{key: from}, add)
	s.tree.AscendLessThan(member[V]{key: from}, add)
	return values
}

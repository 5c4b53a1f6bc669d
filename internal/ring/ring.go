// Package ring keeps the latest values of a series.
package ring

import "slices"

// chunk is how many values a ring makes room for at a time, so that filling it never copies.
const chunk = 1024

// Ring is not safe for concurrent use. The zero Ring keeps nothing.
type Ring[T any] struct {
	capacity int
	chunks   [][]T
	next     int // This is the index of the chunk to write after the current one.
	rest     []T // This is the unwritten part of the current chunk.
	added    uint64
	nowhere  T // A ring with no room has its values written here.
}

// New returns a ring for up to capacity values. It takes memory as it fills.
func New[T any](capacity int) *Ring[T] { return &Ring[T]{capacity: max(capacity, 0)} }

// Add returns the place of a new value, which the caller must overwrite.
// If the ring is full, it is that of the oldest.
func (r *Ring[T]) Add() *T {
	r.added++
	if len(r.rest) == 0 && !r.nextChunk() {
		return &r.nowhere
	}
	place := &r.rest[0]
	r.rest = r.rest[1:]
	return place
}

// nextChunk moves to the next chunk, and reports false if the ring has no room at all.
func (r *Ring[T]) nextChunk() bool {
	if r.capacity == 0 {
		return false
	}
	if r.next == len(r.chunks) {
		if missing := r.capacity - len(r.chunks)*chunk; missing > 0 {
			r.chunks = append(r.chunks, make([]T, min(missing, chunk)))
		} else {
			r.next = 0
		}
	}
	r.rest = r.chunks[r.next]
	r.next++
	return true
}

// Values returns a copy of the values kept, oldest first, and how many came before them.
func (r *Ring[T]) Values() (values []T, dropped uint64) {
	if len(r.chunks) == 0 {
		return nil, r.added
	}
	var parts [][]T
	if r.added > uint64(r.capacity) {
		parts = append(append(parts, r.rest), r.chunks[r.next:]...)
	}
	this := r.chunks[r.next-1]
	parts = append(append(parts, r.chunks[:r.next-1]...), this[:len(this)-len(r.rest)])
	values = slices.Concat(parts...)
	return values, r.added - uint64(len(values))
}

package tree

import (
	"unsafe"

	"github.com/segalloc/segalloc/snapshot/snapfile/internal/budget"
)

const (
	chunkBits = 15
	chunkSize = 1 << chunkBits
)

// Column is a list that grows without being copied, so that it leaves no garbage.
type Column[T any] struct {
	chunks [][]T
	n      int
}

// Len returns the number of items.
func (c *Column[T]) Len() int { return c.n }

// At returns item i.
func (c *Column[T]) At(i int) T { return c.chunks[i>>chunkBits][i&(chunkSize-1)] }

// Set replaces item i.
func (c *Column[T]) Set(i int, item T) { c.chunks[i>>chunkBits][i&(chunkSize-1)] = item }

// Add appends an item, and charges b for the memory. The caller must heed b.Err before long.
func (c *Column[T]) Add(item T, b *budget.Budget) {
	if c.n&(firstChunk-1) == 0 {
		c.grow(b)
	}
	c.Set(c.n, item)
	c.n++
}

// firstChunk is the size that the first chunk starts at, so that a small document is cheap.
const firstChunk = 256

func (c *Column[T]) grow(b *budget.Budget) {
	var item T
	switch {
	case c.n == 0:
		c.chunks = [][]T{make([]T, firstChunk)}
	case c.n&(chunkSize-1) == 0:
		b.Spend(chunkSize * int(unsafe.Sizeof(item)))
		c.chunks = append(c.chunks, make([]T, chunkSize))
	case c.n == len(c.chunks[0]):
		c.chunks[0] = append(c.chunks[0], make([]T, c.n)...)
	}
}

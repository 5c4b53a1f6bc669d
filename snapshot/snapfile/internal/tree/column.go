package tree

import (
	"unsafe"

	"github.com/segalloc/segalloc/snapshot/snapfile/internal/budget"
)

const (
	chunkBits = 13
	chunkSize = 1 << chunkBits
)

// Column is a list that grows without being copied, so that it leaves no garbage.
type Column[T any] struct {
	chunks []*[chunkSize]T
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
	if c.n&(chunkSize-1) == 0 {
		c.grow(b)
	}
	c.chunks[c.n>>chunkBits][c.n&(chunkSize-1)] = item
	c.n++
}

func (c *Column[T]) grow(b *budget.Budget) {
	b.Spend(int(unsafe.Sizeof(*c.chunks[0])))
	c.chunks = append(c.chunks, new([chunkSize]T))
}

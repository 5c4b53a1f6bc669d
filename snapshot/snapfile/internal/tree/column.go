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
	slab   slab[T]
}

// Len returns the number of items.
func (c *Column[T]) Len() int { return c.n }

// At returns item i.
func (c *Column[T]) At(i int) T { return c.chunks[uint(i)/chunkSize][uint(i)%chunkSize] }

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
	c.chunks = append(c.chunks, c.slab.chunk(len(c.chunks), b))
}

// slab is memory that has been taken and not yet cut into chunks.
type slab[T any] struct{ rest [][chunkSize]T }

// chunk returns one for a holder of so many. The more it has, the more are taken at once.
func (s *slab[T]) chunk(have int, b *budget.Budget) *[chunkSize]T {
	if len(s.rest) == 0 {
		n := min(max(have, 1), 256)
		if !b.Spend(n * int(unsafe.Sizeof(s.rest[0]))) {
			n = 1
		}
		s.rest = Make[[chunkSize]T](n)
	}
	chunk := &s.rest[0]
	s.rest = s.rest[1:]
	return chunk
}

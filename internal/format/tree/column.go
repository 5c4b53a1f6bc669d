package tree

import (
	"unsafe"

	"github.com/segalloc/segalloc/internal/format/budget"
)

// ChunkSize is how many items are stored together.
const ChunkSize = 1 << 13

// Column is a list that grows without being copied, so that it leaves no garbage.
type Column[T any] struct {
	chunks []*[ChunkSize]T
	n      int
	slab   slab[T]
}

// Len returns the number of items.
func (c *Column[T]) Len() int { return c.n }

// At returns item i.
func (c *Column[T]) At(i int) T { return c.chunks[uint(i)/ChunkSize][uint(i)%ChunkSize] }

// Chunks returns the items, for a loop that cannot afford At. It is valid until the next Add.
func (c *Column[T]) Chunks() []*[ChunkSize]T { return c.chunks }

// Set replaces item i.
func (c *Column[T]) Set(i int, item T) { c.chunks[uint(i)/ChunkSize][uint(i)%ChunkSize] = item }

// Add appends an item, and charges b for the memory. The caller must heed b.Err before long.
func (c *Column[T]) Add(item T, b *budget.Budget) {
	if c.n&(ChunkSize-1) == 0 {
		c.grow(b)
	}
	c.chunks[len(c.chunks)-1][c.n&(ChunkSize-1)] = item
	c.n++
}

func (c *Column[T]) grow(b *budget.Budget) {
	c.chunks = append(c.chunks, c.slab.chunk(len(c.chunks), b))
}

// slab is memory that has been taken and not yet cut into chunks.
type slab[T any] struct{ rest [][ChunkSize]T }

// chunk returns one for a holder of so many. The more it has, the more are taken at once.
func (s *slab[T]) chunk(have int, b *budget.Budget) *[ChunkSize]T {
	if len(s.rest) == 0 {
		n := min(max(have, 1), 256)
		if !b.Spend(n * int(unsafe.Sizeof(s.rest[0]))) {
			n = 1
		}
		s.rest = Make[[ChunkSize]T](n)
	}
	chunk := &s.rest[0]
	s.rest = s.rest[1:]
	return chunk
}

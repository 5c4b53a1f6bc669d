package viewpage

import "encoding/binary"

// column says where a list of integers is among the page's bytes. Each is a signed varint.
type column struct {
	Offset int  `json:"offset"`
	Length int  `json:"length"`
	Steps  bool `json:"steps"` // each is written as its difference from the one before
}

// table is columns of one length, by name.
type table map[string]column

// columns holds the bytes of every column.
type columns []byte

func (c *columns) values(n int, value func(i int) int64) column {
	at := column{Offset: len(*c), Length: n}
	for i := range n {
		*c = binary.AppendVarint(*c, value(i))
	}
	return at
}

// steps is values, for those that are close to their neighbours.
func (c *columns) steps(n int, value func(i int) int64) column {
	var last int64
	at := c.values(n, func(i int) int64 {
		before := last
		last = value(i)
		return last - before
	})
	at.Steps = true
	return at
}

// numbering gives each distinct value a number, from 0 in the order in which they come.
type numbering[T comparable] struct {
	all     []T
	numbers map[T]int64
}

func (n *numbering[T]) of(v T) int64 {
	number, ok := n.numbers[v]
	if !ok {
		if n.numbers == nil {
			n.numbers = map[T]int64{}
		}
		number = int64(len(n.all))
		n.numbers[v], n.all = number, append(n.all, v)
	}
	return number
}

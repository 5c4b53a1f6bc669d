package input

import (
	"compress/gzip"
	"io"

	"github.com/segalloc/segalloc/internal/format/budget"
)

// Packer writes gzip data that Open accepts as our own, however repetitive it is: where
// it would pack so well as to look like a bomb, it is padded with empty blocks.
type Packer struct {
	zw             *gzip.Writer
	out            counter
	unpacked, cost int64
}

type counter struct {
	w io.Writer
	n int64
}

func (c *counter) Write(p []byte) (int, error) {
	n, err := c.w.Write(p)
	c.n += int64(n)
	return n, err
}

// NewPacker returns a packer that writes to w.
func NewPacker(w io.Writer) *Packer {
	p := &Packer{out: counter{w: w}}
	p.zw = gzip.NewWriter(&p.out)
	return p
}

// Cost notes that what is about to be written will take a reader n bytes of memory.
func (p *Packer) Cost(n int) { p.cost += int64(n) }

func (p *Packer) Write(data []byte) (int, error) {
	p.unpacked += int64(len(data))
	for p.unpacked > budget.Base/4+ownRatio*p.out.n || p.cost > budget.Base/2+budget.PerByte*p.out.n {
		if err := p.zw.Flush(); err != nil {
			return 0, err
		}
	}
	return p.zw.Write(data)
}

// Close ends the gzip data.
func (p *Packer) Close() error { return p.zw.Close() }

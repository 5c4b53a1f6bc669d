package input

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/internal/format/budget"
)

// maxRatio is how far gzip data may expand, after an allowance. Real pickles
// expand 10 to 40 times, JSON with stacks up to 200, and a bomb about a thousand.
const maxRatio = 500

func allowance() int64 { return budget.Base / 2 }

var errBomb = fmt.Errorf("%w: the gzip data expands more than %d times, like a gzip bomb; if the file is genuine, unpack it first", budget.ErrLimit, maxRatio)

// Open returns a window on the contents of r, unpacked if they start like gzip.
// The bytes of r earn memory in b as they are read. Once done has returned, r is no longer in use.
func Open(r io.Reader, b *budget.Budget) (in *Window, done func(), err error) {
	file := &earner{r: r, budget: b}
	in = New(file)
	in.Fill(2)
	if head := string(in.Rest()[:min(len(in.Rest()), 2)]); head != "\x1f\x8b" && head != "\x1f" {
		return in, func() {}, in.Err()
	}
	g := &gunzipper{file: file, packed: bufio.NewReader(in)}
	if err := g.nextMember(); err != nil {
		return nil, nil, g.explain(err)
	}
	unpacked := readAhead(g)
	return New(unpacked), unpacked.stop, nil
}

type earner struct {
	r      io.Reader
	budget *budget.Budget
	n      int64
}

func (e *earner) Read(p []byte) (int, error) {
	n, err := e.r.Read(p)
	e.n += int64(n)
	e.budget.Earn(n)
	return n, err
}

type gunzipper struct {
	file     *earner
	packed   *bufio.Reader
	member   gzip.Reader
	unpacked int64
}

// nextMember passes over the zeros that some archivers pad with, as gzip itself does.
func (g *gunzipper) nextMember() error {
	for {
		c, err := g.packed.ReadByte()
		if err != nil {
			return err
		}
		if c != 0 {
			break
		}
	}
	_ = g.packed.UnreadByte() // a byte has just been read
	err := g.member.Reset(g.packed)
	g.member.Multistream(false)
	return err
}

func (g *gunzipper) Read(p []byte) (int, error) {
	if g.unpacked > allowance()+maxRatio*g.file.n {
		return 0, errBomb
	}
	n, err := g.member.Read(p)
	g.unpacked += int64(n)
	if errors.Is(err, io.EOF) {
		err = g.nextMember()
	}
	return n, g.explain(err)
}

func (g *gunzipper) explain(err error) error {
	_, corrupt := errors.AsType[flate.CorruptInputError](err)
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return Truncated("the gzip data", g.file.n)
	case corrupt || errors.Is(err, gzip.ErrChecksum) || errors.Is(err, gzip.ErrHeader):
		return fmt.Errorf("the gzip data is %w: %w", ErrDamaged, err)
	default:
		return err
	}
}

// Packer writes gzip data that Open accepts, however repetitive it is: where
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
	for p.unpacked > allowance()/2+maxRatio*p.out.n || p.cost > budget.Base/2+budget.PerByte*p.out.n {
		if err := p.zw.Flush(); err != nil {
			return 0, err
		}
	}
	return p.zw.Write(data)
}

// Close ends the gzip data.
func (p *Packer) Close() error { return p.zw.Close() }

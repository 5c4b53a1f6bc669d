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

// Open returns a window on the contents of r, unpacked if they start like gzip. It counts the bytes of both in b.
func Open(r io.Reader, b *budget.Budget) (*Window, error) {
	file := &earner{r: r, budget: b}
	in := New(file)
	in.Fill(2)
	if head := string(in.Rest()[:min(len(in.Rest()), 2)]); head != "\x1f\x8b" && head != "\x1f" {
		return in, in.Err()
	}
	g := &gunzipper{file: file, packed: bufio.NewReader(in)}
	if err := g.nextMember(); err != nil {
		return nil, g.explain(err)
	}
	return New(g), nil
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
	file   *earner
	packed *bufio.Reader
	member gzip.Reader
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
	_ = g.packed.UnreadByte() // It cannot fail, since a byte has just been read.
	err := g.member.Reset(g.packed)
	g.member.Multistream(false)
	return err
}

func (g *gunzipper) Read(p []byte) (int, error) {
	n, err := g.member.Read(p)
	if !g.file.budget.Unpack(n) {
		return 0, g.file.budget.Err()
	}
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

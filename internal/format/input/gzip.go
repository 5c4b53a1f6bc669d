package input

import (
	"bufio"
	"compress/flate"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
)

// How far gzip data may expand, after an allowance. A plain bomb expands about a thousand times.
const (
	usualRatio = 40  // Real pickles and profiler traces expand less, so they pass at any size.
	ownRatio   = 500 // Our JSON spells out every stack, and [Packer] pads what would expand more.
)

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

// maxUnpacked returns how much the data that has been read so far may unpack to. It bounds
// the time of a bomb that takes no memory.
func (g *gunzipper) maxUnpacked() int64 {
	if g.file.budget.Own() {
		return budget.Base/2 + ownRatio*g.file.n
	}
	return 8*budget.Base + usualRatio*g.file.n
}

func (g *gunzipper) Read(p []byte) (int, error) {
	if most := g.maxUnpacked(); g.unpacked > most {
		return 0, fmt.Errorf("%w: the gzip data unpacks to more than %v, like a gzip bomb; if the file is genuine, unpack it first", budget.ErrLimit, device.Size(most))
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

// Package gunzip reads a stream that may or may not be gzipped.
package gunzip

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
)

// A stream may expand by maxRatio, after an allowance. Real snapshots expand
// 10 to 30 times; a file made to exhaust memory, about a thousand.
const (
	maxRatio  = 300
	allowance = 4 << 20
)

const bufferSize = 64 << 10

// ErrBomb means that a stream expands far more than any real file does.
var ErrBomb = fmt.Errorf("the gzip data expands more than %d times; if the file is genuine, unpack it first", maxRatio)

// Open returns the contents of r, unpacked if they start like gzip.
func Open(r io.Reader) (*bufio.Reader, error) {
	packed := &counter{r: r}
	in := bufio.NewReaderSize(packed, bufferSize)
	magic, err := in.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if !bytes.Equal(magic, []byte{0x1f, 0x8b}) {
		return in, nil
	}
	zr, err := gzip.NewReader(in)
	if err != nil {
		return nil, damaged(err)
	}
	return bufio.NewReaderSize(&guard{counter{r: zr}, packed}, bufferSize), nil
}

func damaged(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("the gzip data is truncated: %w", err)
	}
	return fmt.Errorf("the gzip data is damaged: %w", err)
}

type counter struct {
	r io.Reader
	n int64
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.n += int64(n)
	return n, err
}

type guard struct {
	unpacked counter
	packed   *counter
}

func (g *guard) Read(p []byte) (int, error) {
	if g.unpacked.n > allowance+maxRatio*g.packed.n {
		return 0, ErrBomb
	}
	n, err := g.unpacked.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = damaged(err)
	}
	return n, err
}

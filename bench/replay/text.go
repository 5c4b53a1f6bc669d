package replay

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

// textReader undoes what editors and spreadsheets do to ASCII text: it drops a
// byte-order mark, narrows UTF-16, and ends every line with a line feed alone.
type textReader struct {
	in      *bufio.Reader
	wide    binary.ByteOrder // nil unless the text is UTF-16
	afterCR bool
}

func newTextReader(in *bufio.Reader) *textReader {
	t := &textReader{in: in}
	head, _ := in.Peek(3) // a shorter file has no mark
	mark := 0
	switch {
	case bytes.HasPrefix(head, []byte{0xef, 0xbb, 0xbf}):
		mark = 3
	case bytes.HasPrefix(head, []byte{0xff, 0xfe}):
		mark, t.wide = 2, binary.LittleEndian
	case bytes.HasPrefix(head, []byte{0xfe, 0xff}):
		mark, t.wide = 2, binary.BigEndian
	}
	_, _ = in.Discard(mark) // it is buffered
	return t
}

func (t *textReader) next() (byte, error) {
	first, err := t.in.ReadByte()
	if err != nil || t.wide == nil {
		return first, err
	}
	second, err := t.in.ReadByte()
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if t.wide == binary.BigEndian {
		first, second = second, first
	}
	if second != 0 {
		return '?', err // no field that is read may hold such a character
	}
	return first, err
}

func (t *textReader) Read(p []byte) (n int, err error) {
	for n < len(p) {
		c, err := t.next()
		if err != nil {
			return n, err
		}
		skip := t.afterCR && c == '\n'
		if t.afterCR = c == '\r'; t.afterCR {
			c = '\n'
		}
		if !skip {
			p[n] = c
			n++
		}
	}
	return n, nil
}

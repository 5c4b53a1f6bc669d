package pyjson

import (
	"io"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/internal/format/tree"
)

const flushSize = 64 << 10

// Encoder is a [tree.Encoder] that writes JSON on one line.
type Encoder struct {
	w       io.Writer
	buf     []byte
	closers []byte // Each open container has its closing bracket here.
	comma   bool   // A comma is due before the next key or value.
	kept    [][]byte
	keeping int // This counts the calls of Keep under way, during which buf must not be flushed.
	err     error
}

// NewEncoder returns an encoder that writes to w. If w is nil, it keeps the text for Take.
func NewEncoder(w io.Writer) *Encoder { return &Encoder{w: w} }

// Len returns the size of the text that has not been written out or taken.
func (e *Encoder) Len() int { return len(e.buf) }

// Take returns that text, which is valid until the next call, and starts afresh.
func (e *Encoder) Take() []byte {
	text := e.buf
	e.buf, e.closers, e.comma = e.buf[:0], e.closers[:0], false
	return text
}

func (e *Encoder) flush() {
	if e.err == nil {
		_, e.err = e.w.Write(e.buf)
	}
	e.buf = e.buf[:0]
}

// next returns the buffer, ready for a key or a value.
func (e *Encoder) next() []byte {
	if len(e.buf) >= flushSize && e.keeping == 0 && e.w != nil {
		e.flush()
	}
	if e.comma {
		return append(e.buf, ',')
	}
	e.comma = true
	return e.buf
}

// Null writes null.
func (e *Encoder) Null() { e.buf = append(e.next(), "null"...) }

// Bool writes b.
func (e *Encoder) Bool(b bool) { e.buf = strconv.AppendBool(e.next(), b) }

// Int writes n.
func (e *Encoder) Int(n int64) { e.buf = strconv.AppendInt(e.next(), n, 10) }

// Uint writes n.
func (e *Encoder) Uint(n uint64) { e.buf = strconv.AppendUint(e.next(), n, 10) }

// Number writes text as it is.
func (e *Encoder) Number(text string) { e.buf = append(e.next(), text...) }

// String writes s, with U+FFFD for whatever is not UTF-8.
func (e *Encoder) String(s string) {
	const hex = "0123456789abcdef"
	s = strings.ToValidUTF8(s, "\ufffd")
	buf, done := append(e.next(), '"'), 0
	start := len(buf)
	for i := range len(s) {
		switch c := s[i]; {
		case c == '"' || c == '\\':
			buf, done = append(append(buf, s[done:i]...), '\\', c), i+1
		case c == '\n':
			buf, done = append(append(buf, s[done:i]...), '\\', 'n'), i+1
		case c < ' ' || c == 0x7f:
			buf, done = append(append(buf, s[done:i]...), '\\', 'u', '0', '0', hex[c>>4], hex[c&15]), i+1
		}
	}
	if buf = append(buf, s[done:]...); len(buf)-start > tree.MaxText && e.err == nil {
		e.err = tree.ErrTooLong
	}
	buf = append(buf, '"')
	e.buf = buf
}

// Pair writes a list of two.
func (e *Encoder) Pair(a, b uint64) {
	e.Begin(tree.List)
	e.Uint(a)
	e.Uint(b)
	e.End()
}

// Begin opens a list or a dict.
func (e *Encoder) Begin(k tree.Kind) {
	brackets := "[]"
	if k == tree.Dict {
		brackets = "{}"
	}
	e.buf, e.closers = append(e.next(), brackets[0]), append(e.closers, brackets[1])
	e.comma = false
}

// Key writes the key of the next value.
func (e *Encoder) Key(name string) {
	e.String(name)
	e.buf, e.comma = append(e.buf, ':'), false
}

// End closes the innermost container.
func (e *Encoder) End() {
	last := len(e.closers) - 1
	e.buf, e.closers, e.comma = append(e.buf, e.closers[last]), e.closers[:last], true
}

// Keep calls write and keeps the text that it wrote.
func (e *Encoder) Keep(write func()) int {
	e.buf = e.next()
	e.comma = false
	start := len(e.buf)
	e.keeping++
	write()
	e.keeping--
	e.kept = append(e.kept, append([]byte(nil), e.buf[start:]...))
	return len(e.kept) - 1
}

// Again writes a text that was kept.
func (e *Encoder) Again(ref int) { e.buf = append(e.next(), e.kept[ref]...) }

// Err returns the first error: the writer's, or that a string was too long to read back.
func (e *Encoder) Err() error { return e.err }

// Close ends the line and flushes it.
func (e *Encoder) Close() error {
	e.buf = append(e.buf, '\n')
	e.flush()
	return e.err
}

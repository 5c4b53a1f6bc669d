package pickle

import (
	"encoding/binary"
	"io"
	"math"
	"math/big"
	"math/bits"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/internal/format/tree"
)

const (
	frameSize   = 64 << 10
	frameHeader = 9
	// batch is the most items that one opcode adds. PyTorch's viewer passes them as arguments of a call.
	batch = 1000
)

// Encoder is a [tree.Encoder] that writes protocol 4, in the opcodes that PyTorch's viewer knows.
type Encoder struct {
	w       io.Writer
	buf     []byte // It holds room for a frame's header, and then the frame under way.
	open    []level
	strings map[string]int
	memos   int
	err     error
}

// level is a container that is being written.
type level struct {
	closer  byte
	pending int // This counts the values since the container's mark.
}

// NewEncoder returns an encoder that writes to w.
func NewEncoder(w io.Writer) *Encoder {
	e := &Encoder{w: w, buf: make([]byte, frameHeader), strings: map[string]int{}}
	_, e.err = w.Write([]byte{opProto, 4})
	return e
}

func (e *Encoder) flush() {
	e.buf[0] = opFrame
	binary.LittleEndian.PutUint64(e.buf[1:], uint64(len(e.buf)-frameHeader))
	if e.err == nil {
		_, e.err = e.w.Write(e.buf)
	}
	e.buf = e.buf[:frameHeader]
}

// next returns the buffer, ready for a key or a value.
func (e *Encoder) next() []byte {
	if len(e.buf) >= frameSize {
		e.flush()
	}
	if len(e.open) == 0 {
		return e.buf
	}
	in := &e.open[len(e.open)-1]
	if in.pending == batch {
		e.buf, in.pending = append(e.buf, in.closer), 0
	}
	if in.pending++; in.pending == 1 {
		return append(e.buf, opMark)
	}
	return e.buf
}

// Null writes None.
func (e *Encoder) Null() { e.buf = append(e.next(), opNone) }

// Bool writes b.
func (e *Encoder) Bool(b bool) {
	if b {
		e.buf = append(e.next(), opNewTrue)
	} else {
		e.buf = append(e.next(), opNewFalse)
	}
}

// Int writes n.
func (e *Encoder) Int(n int64) {
	switch {
	case n >= 0:
		e.Uint(uint64(n))
	case n >= math.MinInt32:
		e.buf = binary.LittleEndian.AppendUint32(append(e.next(), opBinInt), uint32(n))
	default:
		e.buf = binary.LittleEndian.AppendUint64(append(e.next(), opLong1, 8), uint64(n))
	}
}

// Uint writes n.
func (e *Encoder) Uint(n uint64) { e.buf = appendUint(e.next(), n) }

func appendUint(buf []byte, n uint64) []byte {
	switch {
	case n <= math.MaxUint8:
		return append(buf, opBinInt1, byte(n))
	case n <= math.MaxUint16:
		return binary.LittleEndian.AppendUint16(append(buf, opBinInt2), uint16(n))
	case n <= math.MaxInt32:
		return binary.LittleEndian.AppendUint32(append(buf, opBinInt), uint32(n))
	}
	var digits [9]byte
	binary.LittleEndian.PutUint64(digits[:], n)
	length := bits.Len64(n)/8 + 1 // with room for the sign
	return append(append(buf, opLong1, byte(length)), digits[:length]...)
}

// Number writes an integer of any size, or a float.
func (e *Encoder) Number(text string) {
	n, whole := new(big.Int).SetString(text, 10)
	if !whole {
		f, _ := strconv.ParseFloat(text, 64) // out of range is infinite, as in Python
		e.buf = binary.BigEndian.AppendUint64(append(e.next(), opBinFloat), math.Float64bits(f))
		return
	}
	digits := make([]byte, n.BitLen()/8+1)
	if n.Sign() < 0 {
		n.Add(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(digits))))
	}
	slices.Reverse(n.FillBytes(digits))
	e.buf = append(appendSized(e.next(), opLong1, opLong4, len(digits)), digits...)
}

// appendSized appends the opcode that takes n as one byte if it fits, and otherwise as four.
func appendSized(buf []byte, short, long byte, n int) []byte {
	if n <= math.MaxUint8 {
		return append(buf, short, byte(n))
	}
	return binary.LittleEndian.AppendUint32(append(buf, long), uint32(n))
}

// String writes s, with U+FFFD for whatever is not UTF-8, which Python would refuse.
func (e *Encoder) String(s string) {
	if ref, ok := e.strings[s]; ok {
		e.Again(ref)
		return
	}
	e.strings[s] = e.Keep(func() {
		valid := strings.ToValidUTF8(s, "\ufffd")
		e.buf = append(appendSized(e.next(), opShortBinUnicode, opBinUnicode, len(valid)), valid...)
	})
}

// Pair writes a tuple of two.
func (e *Encoder) Pair(a, b uint64) { e.buf = append(appendUint(appendUint(e.next(), a), b), opTuple2) }

// Begin opens a list or a dict.
func (e *Encoder) Begin(k tree.Kind) {
	opener, closer := byte(opEmptyList), byte(opAppends)
	if k == tree.Dict {
		opener, closer = opEmptyDict, opSetItems
	}
	e.buf = append(e.next(), opener)
	e.open = append(e.open, level{closer: closer})
}

// Key writes the key of the next value.
func (e *Encoder) Key(name string) { e.String(name) }

// End closes the innermost container.
func (e *Encoder) End() {
	last := len(e.open) - 1
	if e.open[last].pending > 0 {
		e.buf = append(e.buf, e.open[last].closer)
	}
	e.open = e.open[:last]
}

// Keep calls write and puts what it wrote in the memo.
func (e *Encoder) Keep(write func()) int {
	write()
	e.buf = append(e.buf, opMemoize)
	e.memos++
	return e.memos - 1
}

// Again writes a reference to the memo.
func (e *Encoder) Again(ref int) { e.buf = appendSized(e.next(), opBinGet, opLongBinGet, ref) }

// Err returns the writer's first error.
func (e *Encoder) Err() error { return e.err }

// Close ends the pickle and flushes it.
func (e *Encoder) Close() error {
	e.buf = append(e.buf, opStop)
	e.flush()
	return e.err
}

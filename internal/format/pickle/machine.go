package pickle

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/big"
	"slices"

	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/tree"
)

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

func (d *decoder) damaged(why string) { d.fail(input.Damaged("the pickle", why, d.in.Offset())) }

func (d *decoder) refuseName(module, name string) {
	d.fail(fmt.Errorf("%w: it names %+.80q", ErrCode, module+"."+name))
}

// idle charges for an instruction that takes no memory, so that an endless run of them is refused too.
func (d *decoder) idle() { d.doc.Budget.Work(16) }

// bytes consumes length bytes. They are valid until the next read.
func (d *decoder) bytes(length uint64) []byte {
	switch {
	case d.err != nil:
	case !d.in.Fill(int(min(length, tree.MaxText+1))):
		err := input.Truncated("the pickle", d.in.Offset()+int64(len(d.in.Rest())))
		if length > lookahead {
			err = fmt.Errorf("%w, inside a string that claims a length of %d", err, length)
		}
		d.fail(cmp.Or(d.in.Err(), err))
	case length > tree.MaxText:
		d.fail(tree.ErrTooLong)
	default:
		d.in.Pos += int(length)
		return d.in.Data[d.in.Pos-int(length) : d.in.Pos]
	}
	return nil
}

// number reads an unsigned little-endian integer.
func (d *decoder) number(width uint64) (n uint64) {
	for i, b := range d.bytes(width) {
		n |= uint64(b) << (8 * i)
	}
	return n
}

// long decodes a little-endian integer in two's complement.
func (d *decoder) long(digits []byte) tree.Value {
	if len(digits) == 8 {
		return d.doc.Int(int64(binary.LittleEndian.Uint64(digits)))
	}
	if len(digits) == 9 && digits[8] == 0 {
		return d.doc.Uint(binary.LittleEndian.Uint64(digits))
	}
	if len(digits) > tree.MaxNumber {
		d.fail(tree.ErrLongNumber)
		return 0
	}
	d.doc.Budget.Work(128 + 8*len(digits))
	digits = slices.Clone(digits)
	slices.Reverse(digits)
	n := new(big.Int).SetBytes(digits)
	if len(digits) > 0 && digits[0] >= 0x80 {
		n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(digits))))
	}
	switch {
	case n.IsInt64():
		return d.doc.Int(n.Int64())
	case n.IsUint64():
		return d.doc.Uint(n.Uint64())
	}
	text := n.Append(nil, 10)
	if len(text) > tree.MaxNumber {
		d.fail(tree.ErrLongNumber)
	}
	return d.doc.Number(text)
}

func (d *decoder) push(v tree.Value) { d.stack = append(d.stack, v) }

// pop returns the top n values. They are valid until the next push.
func (d *decoder) pop(n int) []tree.Value {
	rest := len(d.stack) - n
	if rest < d.floor {
		d.damaged("a value is missing")
		return nil
	}
	values := d.stack[rest:]
	d.stack = d.stack[:rest]
	return values
}

func (d *decoder) popMark() []tree.Value {
	last := len(d.marks) - 1
	if last < 0 {
		d.damaged("a mark is missing")
		return nil
	}
	values := d.pop(len(d.stack) - d.floor)
	d.floor, d.marks = d.marks[last], d.marks[:last]
	return values
}

func (d *decoder) top() tree.Value {
	if len(d.stack) == d.floor {
		d.damaged("a value is missing")
		return 0
	}
	return d.stack[len(d.stack)-1]
}

func (d *decoder) open(kind tree.Kind, items []tree.Value) {
	v := d.doc.Open(kind)
	d.fill(v, kind, items)
	d.push(v)
}

func (d *decoder) extend(kind tree.Kind, items []tree.Value) { d.fill(d.top(), kind, items) }

func (d *decoder) fill(v tree.Value, kind tree.Kind, items []tree.Value) {
	switch {
	case !v.IsOpen(kind):
		d.damaged("items are added to something that cannot hold them")
	case kind == tree.Dict && len(items)%2 != 0:
		d.damaged("a key has no value")
	case len(items) == 0:
		d.idle()
	default:
		d.doc.Extend(v, items)
	}
}

func (d *decoder) remember(index uint64) {
	if index > uint64(d.memo.Len())+maxMemoGap {
		d.damaged("a memo index is out of range")
		return
	}
	if index < uint64(d.memo.Len()) {
		d.idle()
	}
	for uint64(d.memo.Len()) <= index {
		d.memo.Add(0, d.doc.Budget)
	}
	d.memo.Set(int(index), d.top())
}

func (d *decoder) recall(index uint64) {
	if index >= uint64(d.memo.Len()) {
		d.damaged("it refers to a value that it does not hold")
		return
	}
	d.push(d.memo.At(int(index)))
}

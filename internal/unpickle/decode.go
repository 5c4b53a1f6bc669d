package unpickle

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
)

// Proto is the first byte of every pickle that Decode reads.
const Proto = 0x80

// The opcodes, under the names that Python's pickletools gives them.
const (
	opMark            = '('
	opEmptyTuple      = ')'
	opStop            = '.'
	opPop             = '0'
	opPopMark         = '1'
	opDup             = '2'
	opBinBytes        = 'B'
	opShortBinBytes   = 'C'
	opBinFloat        = 'G'
	opBinInt          = 'J'
	opBinInt1         = 'K'
	opBinInt2         = 'M'
	opNone            = 'N'
	opPersID          = 'P'
	opBinPersID       = 'Q'
	opReduce          = 'R'
	opBinString       = 'T'
	opShortBinString  = 'U'
	opBinUnicode      = 'X'
	opEmptyList       = ']'
	opAppend          = 'a'
	opBuild           = 'b'
	opGlobal          = 'c'
	opDict            = 'd'
	opAppends         = 'e'
	opBinGet          = 'h'
	opInst            = 'i'
	opLongBinGet      = 'j'
	opList            = 'l'
	opObj             = 'o'
	opBinPut          = 'q'
	opLongBinPut      = 'r'
	opSetItem         = 's'
	opTuple           = 't'
	opSetItems        = 'u'
	opEmptyDict       = '}'
	opNewObj          = 0x81
	opExt1            = 0x82
	opExt2            = 0x83
	opExt4            = 0x84
	opTuple1          = 0x85
	opTuple2          = 0x86
	opTuple3          = 0x87
	opNewTrue         = 0x88
	opNewFalse        = 0x89
	opLong1           = 0x8a
	opLong4           = 0x8b
	opShortBinUnicode = 0x8c
	opBinUnicode8     = 0x8d
	opBinBytes8       = 0x8e
	opEmptySet        = 0x8f
	opAddItems        = 0x90
	opFrozenSet       = 0x91
	opNewObjEx        = 0x92
	opStackGlobal     = 0x93
	opMemoize         = 0x94
	opFrame           = 0x95
	opByteArray8      = 0x96
)

// Errors of Decode.
var (
	ErrNotPickle = errors.New("not a pickle of protocol 2 to 5")
	ErrTruncated = errors.New("the pickle is truncated")
	ErrDamaged   = errors.New("the pickle is damaged")
	ErrCode      = errors.New("the pickle holds code or objects, and only plain data is read")
)

// decoder is the pickle machine. After the first error its methods do nothing
// harmful and return zeros, so the loop checks once per opcode.
type decoder struct {
	Document
	in    *bufio.Reader
	stack []Value
	marks []int
	memo  []Value
	err   error
}

// Decode reads one pickle, which must be all that in holds.
func Decode(in *bufio.Reader) (*Document, error) {
	d := &decoder{in: in}
	if head, err := in.Peek(2); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if len(head) == 0 || head[0] != Proto || len(head) == 2 && (head[1] < 2 || head[1] > 5) {
		return nil, ErrNotPickle
	}
	for op := byte(d.number(1)); op != opStop && d.err == nil; op = byte(d.number(1)) {
		d.Opcodes++
		d.step(op)
	}
	if top := d.pop(1); d.err == nil {
		d.Root = top[0]
		// Reading on to the end also has gzip verify its checksum.
		if _, err := in.Peek(1); err == nil {
			d.damaged("there is more after its end")
		} else if !errors.Is(err, io.EOF) {
			d.fail(err)
		}
	}
	if d.err != nil {
		return nil, d.err
	}
	doc := d.Document
	return &doc, nil
}

func (d *decoder) step(op byte) {
	switch op {
	case Proto:
		d.number(1)
	case opFrame:
		d.number(8)
	case opMark:
		d.marks = append(d.marks, len(d.stack))
	case opPop:
		d.pop(1)
	case opPopMark:
		d.popMark()
	case opDup:
		d.push(d.top())

	case opNone:
		d.push(Value{})
	case opNewTrue:
		d.push(Value{Bool, 1})
	case opNewFalse:
		d.push(Value{Bool, 0})
	case opBinInt1:
		d.push(Value{Int, d.number(1)})
	case opBinInt2:
		d.push(Value{Int, d.number(2)})
	case opBinInt:
		d.push(Value{Int, uint64(int32(d.number(4)))})
	case opLong1:
		d.push(long(d.text(d.number(1))))
	case opLong4:
		d.push(long(d.text(d.number(4))))
	case opBinFloat:
		d.number(8)
		d.push(Value{Kind: Other})
	case opShortBinUnicode, opShortBinBytes, opShortBinString:
		d.pushString(1)
	case opBinUnicode, opBinBytes, opBinString:
		d.pushString(4)
	case opBinUnicode8, opBinBytes8, opByteArray8:
		d.pushString(8)

	case opEmptyList, opEmptyTuple, opEmptySet:
		d.pushContainer(List, nil)
	case opEmptyDict:
		d.pushContainer(Dict, nil)
	case opList, opTuple, opFrozenSet:
		d.pushContainer(List, d.popMark())
	case opDict:
		d.pushContainer(Dict, d.popMark())
	case opTuple1, opTuple2, opTuple3:
		d.pushContainer(List, d.pop(int(op-opTuple1)+1))
	case opAppend:
		d.extend(List, d.pop(1))
	case opAppends, opAddItems:
		d.extend(List, d.popMark())
	case opSetItem:
		d.extend(Dict, d.pop(2))
	case opSetItems:
		d.extend(Dict, d.popMark())

	case opMemoize:
		d.memo = append(d.memo, d.top())
	case opBinPut:
		d.remember(d.number(1))
	case opLongBinPut:
		d.remember(d.number(4))
	case opBinGet:
		d.recall(d.number(1))
	case opLongBinGet:
		d.recall(d.number(4))

	case opGlobal, opInst:
		d.refuseName(d.line(), d.line())
	case opStackGlobal:
		if name := d.pop(2); d.err == nil {
			d.refuseName(d.Text(name[0]), d.Text(name[1]))
		}
	case opReduce, opBuild, opObj, opNewObj, opNewObjEx, opExt1, opExt2, opExt4, opPersID, opBinPersID:
		d.fail(ErrCode)
	default:
		d.damaged(fmt.Sprintf("unknown opcode %#02x", op))
	}
}

func (d *decoder) fail(err error) {
	if errors.Is(err, io.EOF) {
		err = ErrTruncated
	}
	if d.err == nil {
		d.err = err
	}
}

func (d *decoder) damaged(why string) {
	d.fail(fmt.Errorf("%w: %s, at instruction %d", ErrDamaged, why, d.Opcodes))
}

func (d *decoder) refuseName(module, name string) {
	d.fail(fmt.Errorf("%w: it names %.80q", ErrCode, module+"."+name))
}

// number reads an unsigned little-endian integer.
func (d *decoder) number(width int) (n uint64) {
	for i := range width {
		b, err := d.in.ReadByte()
		if err != nil {
			d.fail(err)
			return 0
		}
		n |= uint64(b) << (8 * i)
	}
	return n
}

// text takes memory only as the bytes arrive, so a false length costs nothing.
func (d *decoder) text(length uint64) string {
	var b strings.Builder
	for length > 0 && d.err == nil {
		chunk, err := d.in.Peek(int(min(length, uint64(d.in.Size()))))
		if err != nil {
			d.fail(err)
		}
		b.Write(chunk)
		n, _ := d.in.Discard(len(chunk)) // they are buffered, so it cannot fail
		length -= uint64(n)
	}
	return b.String()
}

func (d *decoder) line() string {
	line, _ := d.in.ReadSlice('\n') // for an error message only
	return strings.TrimSpace(string(line))
}

// long decodes a little-endian integer in two's complement.
func long(digits string) Value {
	if digits == "" {
		return Value{Kind: Int}
	}
	var bits uint64
	var fill byte
	negative := digits[len(digits)-1] >= 0x80
	if negative {
		bits, fill = math.MaxUint64, 0xff
	}
	for i := len(digits) - 1; i >= 0; i-- {
		if i >= 8 && digits[i] != fill {
			return Value{Kind: Other}
		}
		bits = bits<<8 | uint64(digits[i])
	}
	switch {
	case negative == (int64(bits) < 0):
		return Value{Int, bits}
	case negative:
		return Value{Kind: Other}
	default:
		return Value{Uint, bits}
	}
}

func (d *decoder) push(v Value) { d.stack = append(d.stack, v) }

// pop returns the top n values. They are valid until the next push.
func (d *decoder) pop(n int) []Value {
	floor := 0
	if len(d.marks) > 0 {
		floor = d.marks[len(d.marks)-1]
	}
	rest := len(d.stack) - n
	if rest < floor {
		d.damaged("a value is missing")
		return nil
	}
	values := d.stack[rest:]
	d.stack = d.stack[:rest]
	return values
}

func (d *decoder) popMark() []Value {
	if len(d.marks) == 0 {
		d.damaged("a mark is missing")
		return nil
	}
	values := d.pop(len(d.stack) - d.marks[len(d.marks)-1])
	d.marks = d.marks[:len(d.marks)-1]
	return values
}

func (d *decoder) top() Value {
	values := d.pop(1)
	if values == nil {
		return Value{}
	}
	d.stack = d.stack[:len(d.stack)+1]
	return values[0]
}

func (d *decoder) pushString(lengthWidth int) {
	d.push(Value{String, uint64(len(d.strings))})
	d.strings = append(d.strings, d.text(d.number(lengthWidth)))
}

func (d *decoder) pushContainer(kind Kind, items []Value) {
	d.checkPairs(kind, items)
	d.containers = append(d.containers, slices.Clone(items))
	d.push(Value{kind, uint64(len(d.containers) - 1)})
}

func (d *decoder) extend(kind Kind, items []Value) {
	d.checkPairs(kind, items)
	if into := d.top(); into.Kind == kind {
		d.containers[into.bits] = append(d.containers[into.bits], items...)
	} else {
		d.damaged("items are added to something that cannot hold them")
	}
}

func (d *decoder) checkPairs(kind Kind, items []Value) {
	if kind == Dict && len(items)%2 != 0 {
		d.damaged("a key has no value")
	}
}

func (d *decoder) remember(index uint64) {
	// Picklers count up, so an index beyond the opcodes so far could only be there to take memory.
	if index > uint64(d.Opcodes)+math.MaxUint8 {
		d.damaged("a memo index is out of range")
		return
	}
	for uint64(len(d.memo)) <= index {
		d.memo = append(d.memo, Value{})
	}
	d.memo[index] = d.top()
}

func (d *decoder) recall(index uint64) {
	if index >= uint64(len(d.memo)) {
		d.damaged("it refers to a value that it does not hold")
		return
	}
	d.push(d.memo[index])
}

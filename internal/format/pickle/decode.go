// Package pickle reads the plain data in one of Python's pickles into a tree, and writes it.
//
// Nothing is ever imported or called: a pickle that asks for that is refused.
package pickle

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"regexp"

	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/tree"
)

// ErrCode means that a pickle would have Python import or call something.
var ErrCode = errors.New("the pickle holds code or objects, and only plain data is read")

const (
	// lookahead is the most that run reads of an instruction: a short string.
	lookahead = 2 + math.MaxUint8
	// maxMemoGap is how far a pickler may skip ahead in the memo. They count up.
	maxMemoGap = 1 << 16
)

// Starts reports whether head is the start of a pickle of protocol 2 to 5.
func Starts(head []byte) bool {
	return len(head) > 0 && head[0] == opProto && (len(head) == 1 || 2 <= head[1] && head[1] <= 5)
}

var leadingName = regexp.MustCompile(`^\(*c[\w.]+\n[\w.]+\n[()pq.]`)

// StartsWithName reports whether head is the start of an older pickle, which has no
// signature, that begins by naming a function or a class. Decode refuses it with that name.
func StartsWithName(head []byte) bool { return leadingName.Match(head) }

// decoder is the pickle machine. After the first error its methods do nothing
// harmful and return zeros, so the loop checks once for each instruction.
type decoder struct {
	in    *input.Window
	doc   *tree.Doc
	stack []tree.Value
	floor int   // This is the position of the innermost mark in the stack.
	marks []int // These are the positions of the outer marks.
	memo  tree.Column[tree.Value]
	err   error

	framed int64 // This is the furthest offset that a frame has claimed to reach.
}

// Decode reads one pickle, which must be all that in holds.
func Decode(in *input.Window, doc *tree.Doc) (tree.Value, error) {
	d := &decoder{in: in, doc: doc}
	for d.err == nil {
		in.Fill(lookahead)
		d.run()
		if d.reserve(); doc.Budget.Err() != nil { // Going on would grow the stack although the budget has refused.
			d.fail(doc.Budget.Err())
			break
		}
		op := byte(d.number(1))
		if op == opStop {
			break
		}
		d.step(op)
		d.fail(doc.Budget.Err())
	}
	root := d.top()
	// Reading on to the end also has gzip verify its checksum.
	if d.err == nil && (in.Fill(4<<10) || len(bytes.Trim(in.Rest(), "\x00\r\n\t ")) > 0) {
		d.damaged("there is more after its end")
	}
	if end := in.Offset() + int64(len(in.Rest())); d.framed > end && in.Err() == nil {
		d.fail(fmt.Errorf("%w, inside a frame that claims to be longer", input.Truncated("the pickle", end)))
	}
	return root, cmp.Or(d.err, in.Err(), doc.Budget.Err())
}

// reserve makes room on the stack for what step may push. PyTorch's C++ pickler puts a whole trace there.
func (d *decoder) reserve() {
	if n := cap(d.stack); n-len(d.stack) < 2 && d.doc.Budget.Spend(16*n) {
		d.stack = append(make([]tree.Value, 0, max(2*n, 256)), d.stack...)
	}
}

// run carries out the instructions that make up nearly all of a snapshot, for as long as
// they lie whole in the window and are in order. It leaves anything else to step.
func (d *decoder) run() {
	data, pos, doc := d.in.Data, d.in.Pos, d.doc
	stack, n := d.stack[:cap(d.stack)], len(d.stack)
loop:
	for pos+lookahead <= len(data) && n < len(stack) {
		// References are over half of all instructions, and come in runs: a key and its value, or a stack.
		for memo, known := d.memo.Chunks(), uint64(d.memo.Len()); ; {
			word := binary.LittleEndian.Uint64(data[pos:])
			index, length := word>>8&0xff, 2
			if byte(word) == opLongBinGet {
				index, length = uint64(uint32(word>>8)), 5
			} else if byte(word) != opBinGet {
				break
			}
			if index >= known {
				break loop
			}
			stack[n], n, pos = memo[index/tree.ChunkSize][index%tree.ChunkSize], n+1, pos+length
			if pos+lookahead > len(data) || n == len(stack) {
				break loop
			}
		}
		code := (*[lookahead]byte)(data[pos:])
		switch code[0] {
		case opBinInt1:
			stack[n], n, pos = tree.Small(int64(code[1])), n+1, pos+2
		case opBinInt2:
			stack[n], n, pos = tree.Small(int64(binary.LittleEndian.Uint16(code[1:]))), n+1, pos+3
		case opBinInt:
			stack[n], n, pos = tree.Small(int64(int32(binary.LittleEndian.Uint32(code[1:])))), n+1, pos+5
		case opLong1:
			if code[1]-1 >= 8 {
				break loop
			}
			unused := 64 - 8*code[1]
			stack[n], n, pos = doc.Int(int64(binary.LittleEndian.Uint64(code[2:]))<<unused>>unused), n+1, pos+2+int(code[1])
		case opShortBinUnicode:
			stack[n], n, pos = doc.String(code[2:][:code[1]]), n+1, pos+2+int(code[1])
		case opEmptyDict:
			v := doc.Open(tree.Dict)
			if stack[n], n, pos = v, n+1, pos+1; code[1] == opMemoize && code[2] == opMark && len(d.marks) < tree.MaxDepth {
				d.memo.Add(v, doc.Budget)
				d.marks, d.floor, pos = append(d.marks, d.floor), n, pos+2
			}
		case opEmptyList:
			stack[n], n, pos = doc.Open(tree.List), n+1, pos+1
		case opMemoize:
			if n == d.floor {
				break loop
			}
			d.memo.Add(stack[n-1], doc.Budget)
			pos++
		case opLongBinPut:
			if n == d.floor || int(binary.LittleEndian.Uint32(code[1:])) != d.memo.Len() {
				break loop
			}
			d.memo.Add(stack[n-1], doc.Budget)
			pos += 5
		case opMark:
			if len(d.marks) == tree.MaxDepth {
				break loop
			}
			d.marks, d.floor, pos = append(d.marks, d.floor), n, pos+1
		case opAppends, opSetItems:
			kind, outer := tree.List, len(d.marks)-1
			if code[0] == opSetItems {
				kind = tree.Dict
			}
			if outer < 0 || d.marks[outer] == d.floor || n == d.floor || !stack[d.floor-1].IsOpen(kind) || kind == tree.Dict && (n-d.floor)%2 != 0 {
				break loop
			}
			doc.Extend(stack[d.floor-1], stack[d.floor:n])
			n, d.floor, d.marks, pos = d.floor, d.marks[outer], d.marks[:outer], pos+1
		default:
			break loop
		}
	}
	d.in.Pos, d.stack = pos, stack[:n]
}

// step carries out any instruction.
func (d *decoder) step(op byte) {
	switch op {
	case opProto:
		d.number(1)
		d.idle()
	case opFrame:
		length := min(d.number(8), math.MaxInt64/2)
		d.framed = max(d.framed, d.in.Offset()+int64(length))
		d.idle()
	case opMark:
		if d.marks, d.floor = append(d.marks, d.floor), len(d.stack); len(d.marks) > tree.MaxDepth {
			d.fail(tree.ErrTooDeep)
		}
	case opPop:
		d.pop(1)
		d.idle()
	case opPopMark:
		d.popMark()
		d.idle()
	case opDup:
		d.push(d.top())

	case opNone:
		d.push(0)
	case opNewTrue:
		d.push(tree.True)
	case opNewFalse:
		d.push(tree.False)
	case opBinInt1:
		d.push(tree.Small(int64(d.number(1))))
	case opBinInt2:
		d.push(tree.Small(int64(d.number(2))))
	case opBinInt:
		d.push(tree.Small(int64(int32(d.number(4)))))
	case opLong1:
		d.push(d.long(d.bytes(d.number(1))))
	case opLong4:
		d.push(d.long(d.bytes(d.number(4))))
	case opBinFloat:
		d.doc.Budget.Work(64)
		d.push(d.doc.Float(math.Float64frombits(bits.ReverseBytes64(d.number(8)))))
	case opShortBinUnicode, opShortBinBytes, opShortBinString:
		d.push(d.doc.String(d.bytes(d.number(1))))
	case opBinUnicode, opBinBytes, opBinString:
		d.push(d.doc.String(d.bytes(d.number(4))))
	case opBinUnicode8, opBinBytes8, opByteArray8:
		d.push(d.doc.String(d.bytes(d.number(8))))

	case opEmptyList, opEmptySet:
		d.push(d.doc.Open(tree.List))
	case opEmptyDict:
		d.push(d.doc.Open(tree.Dict))
	case opList:
		d.open(tree.List, d.popMark())
	case opDict:
		d.open(tree.Dict, d.popMark())
	case opEmptyTuple:
		d.push(d.doc.Seal(tree.List, nil))
	case opTuple, opFrozenSet:
		d.push(d.doc.Seal(tree.List, d.popMark()))
	case opTuple1, opTuple2, opTuple3:
		d.push(d.doc.Seal(tree.List, d.pop(int(op-opTuple1)+1)))
	case opAppend:
		d.extend(tree.List, d.pop(1))
	case opAppends, opAddItems:
		d.extend(tree.List, d.popMark())
	case opSetItem:
		d.extend(tree.Dict, d.pop(2))
	case opSetItems:
		d.extend(tree.Dict, d.popMark())

	case opMemoize:
		d.memo.Add(d.top(), d.doc.Budget)
	case opBinPut:
		d.remember(d.number(1))
	case opLongBinPut:
		d.remember(d.number(4))
	case opBinGet:
		d.recall(d.number(1))
	case opLongBinGet:
		d.recall(d.number(4))

	case opGlobal, opInst:
		d.in.Fill(lookahead)
		module, rest, _ := bytes.Cut(d.in.Rest(), []byte("\n"))
		name, _, _ := bytes.Cut(rest, []byte("\n"))
		d.refuseName(string(module), string(name))
	case opStackGlobal:
		if name := d.pop(2); d.err == nil {
			d.refuseName(d.doc.Text(name[0]), d.doc.Text(name[1]))
		}
	case opReduce, opBuild, opObj, opNewObj, opNewObjEx, opExt1, opExt2, opExt4, opPersID, opBinPersID:
		d.fail(ErrCode)
	default:
		d.damaged(fmt.Sprintf("unknown opcode %#02x", op))
	}
}

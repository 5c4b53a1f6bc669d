// Package tree holds a decoded pickle or JSON text in little memory.
//
// A value is one word, and nothing that the collector must scan points to another.
// Equal strings are one value. The contents of a list or a dict are runs of words in an
// arena, and runs that are likely to recur are stored once: the keys of a dict, a list,
// a dict of strings and small numbers. So an event costs a word for each of its values,
// and a stack costs nothing the second time that a file spells it out.
//
// A container is sealed, and is then its one run; or it is open, and is then the index
// of a node that says which runs it has so far. A pickle needs the open kind, because
// it may refer to a container before it fills it.
package tree

import (
	"fmt"
	"math"
	"strconv"

	"github.com/segalloc/segalloc/internal/format/budget"
)

// Limits on what a document holds.
const (
	MaxText   = 16 << 20 // bytes in a string
	MaxNumber = 1024     // characters in a number
	MaxDepth  = 200      // containers inside one another
)

// Errors for what is over those limits.
var (
	ErrTooLong    = fmt.Errorf("%w: it has a string of more than %d MiB", budget.ErrLimit, MaxText>>20)
	ErrLongNumber = fmt.Errorf("%w: it has a number of more than %d digits", budget.ErrLimit, MaxNumber)
	ErrTooDeep    = fmt.Errorf("%w: its lists and dicts are nested too deeply, or contain themselves", budget.ErrLimit)
)

// Kind is the type of a value.
type Kind uint8

// The kinds.
const (
	Null Kind = iota
	Bool
	Int    // An Int has up to 60 bits.
	Uint   // A Uint is a larger integer that fits a uint64.
	Number // Any other number is kept as JSON spells it.
	String
	List // Tuples and sets are lists too.
	Dict
)

// Value is a kind, and what the document needs to find the rest. The zero Value is null.
type Value uint64

const (
	kindMask  = 7
	openFlag  = 8
	valueBits = 4 // So many bits of a Value lie below its payload.
)

// False and True are the values of kind Bool.
const (
	False = Value(Bool)
	True  = Value(Bool) | 1<<valueBits
)

func pack(k Kind, payload uint64) Value { return Value(payload<<valueBits) | Value(k) }

func (v Value) payload() uint64 { return uint64(v) >> valueBits }

// Kind returns the type of v.
func (v Value) Kind() Kind { return Kind(v & kindMask) }

// IsOpen reports whether v is a container of kind k that can be added to.
func (v Value) IsOpen(k Kind) bool { return v&(kindMask|openFlag) == Value(k)|openFlag }

// Name returns the place of a string among all of the document's, which begin
// with the names given to [New]. For another kind it returns more than any place.
func (v Value) Name() uint64 {
	if v.Kind() != String {
		return math.MaxUint64
	}
	return v.payload()
}

// Small returns the value of an integer of up to 60 bits.
func Small(n int64) Value { return pack(Int, uint64(n)) }

// Small returns v if it is of kind Int, and otherwise 0.
func (v Value) Small() int64 {
	if v.Kind() != Int {
		return 0
	}
	return int64(v) >> valueBits
}

// Int returns the value of n.
func (d *Doc) Int(n int64) Value {
	if n<<valueBits>>valueBits == n {
		return Small(n)
	}
	return d.wideInt(n)
}

func (d *Doc) wideInt(n int64) Value {
	if n > 0 {
		return d.Uint(uint64(n))
	}
	return d.Number(strconv.AppendInt(nil, n, 10))
}

// Uint returns the value of n.
func (d *Doc) Uint(n uint64) Value {
	if n < 1<<(63-valueBits) {
		return Small(int64(n))
	}
	return pack(Uint, uint64(d.share([]Value{Value(n)})))
}

// Float returns the value of f, spelled so that it reads back as a float.
func (d *Doc) Float(f float64) Value {
	text := strconv.AppendFloat(nil, f, 'g', -1, 64)
	switch {
	case math.IsInf(f, 1):
		text = []byte("1e999")
	case math.IsInf(f, -1):
		text = []byte("-1e999")
	case f == math.Trunc(f) && math.Abs(f) < 1e21:
		text = strconv.AppendFloat(nil, f, 'f', 1, 64)
	}
	return d.Number(text)
}

// Number returns the value of a number that is spelled as in JSON.
func (d *Doc) Number(text []byte) Value { return pack(Number, d.String(text).payload()) }

// Bits returns a whole number that fits an int64 or a uint64, and false for anything else.
func (d *Doc) Bits(v Value) (uint64, bool) {
	if v.Kind() == Int {
		return uint64(int64(v) >> valueBits), true
	}
	return d.wideBits(v)
}

func (d *Doc) wideBits(v Value) (uint64, bool) {
	if v.Kind() == Uint {
		return uint64(d.words(run(v.payload()))[0]), true
	}
	const longest = 32
	if v.Kind() != Number || len(d.Text(v)) > longest {
		return 0, false
	}
	if n, err := strconv.ParseInt(d.Text(v), 10, 64); err == nil {
		return uint64(n), true
	}
	f, err := strconv.ParseFloat(d.Text(v), 64)
	if err != nil || f != math.Trunc(f) || math.Abs(f) > 1<<53 {
		return 0, false
	}
	return uint64(int64(f)), true
}

// Text returns a String or the spelling of a Number, and "" for another kind.
func (d *Doc) Text(v Value) string {
	if k := v.Kind(); k != String && k != Number {
		return ""
	}
	return d.texts.At(int(v.payload()))
}

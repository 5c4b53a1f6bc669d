package torchdump

import (
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// fields holds the values of a dict's known keys. One that is missing is null.
type fields [keyCount]tree.Value

// values takes typed values out of a document, and keeps the first thing that is wrong with them.
type values struct {
	doc *tree.Doc
	err error
}

func (v *values) fail(format string, args ...any) {
	if v.err == nil {
		v.err = fmt.Errorf(format, args...)
	}
}

// ok reports whether reading may go on.
func (v *values) ok() bool { return v.err == nil && v.doc.Budget.Err() == nil }

// visit charges for a look at each item of a container, since a pickle can refer to one any number of times.
func (v *values) visit(container tree.Value) tree.Value {
	const itemWork = 16
	if !v.doc.Budget.Work(itemWork * (1 + v.doc.Len(container))) {
		return 0
	}
	return container
}

// container returns a list or a dict, or null if there is none.
func (v *values) container(value tree.Value, kind tree.Kind, what key) tree.Value {
	if value.Kind() != kind && value.Kind() != tree.Null {
		v.fail("%v has the wrong type", what)
		return 0
	}
	return v.visit(value)
}

func (v *values) fields(dict tree.Value) (f fields) {
	for name, value := range v.doc.Pairs(v.visit(dict)) {
		if place := name.Name(); place < uint64(keyCount) {
			f[place] = value
		}
	}
	return f
}

// text takes a number too, as a group's name is often one.
func (v *values) text(value tree.Value, what key) string {
	if value.Kind() == tree.Null {
		return ""
	}
	text, ok := v.doc.KeyText(value)
	if !ok {
		v.fail("%v is not a string", what)
	}
	v.doc.Budget.Work(len(text))
	return text
}

// integer takes a string of digits too, which is how the JSON form has some. Null is 0.
func (v *values) integer(value tree.Value, what key) int64 {
	if bits, ok := v.doc.Bits(value); ok || value.Kind() == tree.Null {
		return int64(bits)
	}
	text := v.text(value, what)
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		v.fail("%v is %s, and not a whole number", what, quoted(text))
	}
	return n
}

// count is an integer that cannot be negative, and to which others can be added.
func (v *values) count(value tree.Value, what key) uint64 {
	const most = 1 << 56
	n := v.integer(value, what)
	if n < 0 || n > most {
		v.fail("%v is %d", what, n)
		return 0
	}
	return uint64(n)
}

// instant takes nanoseconds since 1970. Tools that rewrite JSON may have turned so large a number into a float.
func (v *values) instant(value tree.Value, what key) time.Time {
	if value.Kind() == tree.Number {
		if n, err := strconv.ParseFloat(v.doc.Text(value), 64); err == nil && n >= 0 && n < math.MaxInt64 {
			return time.Unix(0, int64(n))
		}
	}
	return time.Unix(0, v.integer(value, what))
}

func quoted(text string) string { return strconv.Quote(textfmt.Shorten(text, 40)) }

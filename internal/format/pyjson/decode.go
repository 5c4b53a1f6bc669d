// Package pyjson reads JSON into a tree as it streams by, and writes it.
//
// It takes what Python's json module writes, which includes NaN and Infinity.
package pyjson

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/tree"
)

const maxSpace = 1 << 20 // bytes of white space in a row

// itemCost is about what an item of a long list will take once it is an event. Equal items
// take nothing in the tree, and without this an endless list of them would be read to its end.
const itemCost = 96

// itemWork is the work that an item of a list counts as, unless it is a dict. A
// snapshot has few such, and they are what a bomb of short lists is made of.
const itemWork = 16

var errSpace = fmt.Errorf("%w: it has more than %d MiB of white space in a row", budget.ErrLimit, maxSpace>>20)

// decoder keeps its first error, and from then on finds the text at an end.
type decoder struct {
	in    *input.Window
	doc   *tree.Doc
	stack []tree.Value
	met   map[string]tree.Value // This caches the strings and numbers that are slow to parse, by their spelling.
	err   error
}

// Decode reads one value, which must be all that in holds.
func Decode(in *input.Window, doc *tree.Doc) (tree.Value, error) {
	d := &decoder{in: in, doc: doc, met: map[string]tree.Value{}}
	root := d.value(0)
	if d.skipSpace() {
		d.damaged("there is more after its end")
	}
	return root, cmp.Or(d.err, in.Err(), doc.Budget.Err())
}

func (d *decoder) fail(err error) { d.err = cmp.Or(d.err, err) }

func (d *decoder) truncated() {
	d.fail(cmp.Or(d.in.Err(), input.Truncated("the JSON", d.in.Offset()+int64(len(d.in.Rest())))))
}

func (d *decoder) damaged(why string) { d.fail(input.Damaged("the JSON", why, d.in.Offset())) }

func (d *decoder) expected(what string) {
	if d.err == nil {
		rest := d.in.Rest()
		d.damaged(fmt.Sprintf("%+q is where %s should be", rest[:min(len(rest), 12)], what))
	}
}

// skipSpace reports whether anything follows the white space.
func (d *decoder) skipSpace() bool {
	in := d.in
	for start := in.Offset(); d.err == nil && in.Fill(1); {
		for i, c := range in.Rest() {
			if c != ' ' && c != '\n' && c != '\r' && c != '\t' {
				in.Pos += i
				return true
			}
		}
		if in.Pos = len(in.Data); in.Offset()-start > maxSpace {
			d.fail(errSpace)
		}
	}
	return false
}

// peek returns the next byte that is not white space. There must be one.
func (d *decoder) peek() byte {
	in := d.in
	if rest := in.Rest(); len(rest) > 1 {
		if rest[0] > ' ' {
			return rest[0]
		}
		if rest[0] == ' ' && rest[1] > ' ' {
			in.Pos++
			return rest[1]
		}
	}
	if !d.skipSpace() {
		d.truncated()
		return 0
	}
	return in.Data[in.Pos]
}

func (d *decoder) value(depth int) tree.Value {
	switch d.peek() {
	case '"':
		return d.text()
	case '{':
		return d.container(tree.Dict, '}', depth+1)
	case '[':
		return d.container(tree.List, ']', depth+1)
	default:
		return d.word()
	}
}

func (d *decoder) container(kind tree.Kind, closer byte, depth int) tree.Value {
	if depth > tree.MaxDepth {
		d.fail(tree.ErrTooDeep)
		return 0
	}
	d.in.Pos++
	base, batches := len(d.stack), 0
	var long tree.Value // This is the container, once it has more items than a batch.
	for more := d.peek() != closer; more && d.err == nil; {
		if kind == tree.Dict {
			d.key()
		}
		v := d.value(depth)
		if kind == tree.List && v.Kind() != tree.Dict {
			d.doc.Budget.Work(itemWork)
		}
		if d.stack = append(d.stack, v); len(d.stack)-base == tree.Batch {
			if long == 0 {
				long = d.doc.Open(kind)
			}
			d.doc.Extend(long, d.stack[base:])
			d.stack = d.stack[:base]
			batches++
			d.doc.Budget.Foresee(batches * tree.Batch * itemCost)
			d.fail(d.doc.Budget.Err())
		}
		switch d.peek() {
		case ',':
			d.in.Pos++
		case closer:
			more = false
		default:
			d.expected("a comma or " + string(closer))
		}
	}
	if d.fail(d.doc.Budget.Err()); d.err != nil {
		return 0
	}
	d.in.Pos++
	items := d.stack[base:]
	d.stack = d.stack[:base]
	if long == 0 {
		return d.doc.Seal(kind, items)
	}
	d.doc.Extend(long, items)
	return long
}

func (d *decoder) key() {
	if d.peek() != '"' {
		d.expected("a key")
		return
	}
	d.stack = append(d.stack, d.text())
	if d.peek() != ':' {
		d.expected("a colon")
		return
	}
	d.in.Pos++
}

// text reads the string whose opening quote is next.
func (d *decoder) text() tree.Value {
	quoted, escapes := d.quoted()
	switch {
	case quoted == nil:
		return 0
	case escapes:
		return d.unescape(quoted)
	}
	d.in.Pos += len(quoted)
	return d.intern(quoted[1 : len(quoted)-1])
}

// quoted returns the string whose opening quote is next, with its quotes, and does not consume it. It returns nil after an error.
func (d *decoder) quoted() (quoted []byte, escapes bool) {
	in := d.in
	for from := 1; d.err == nil; {
		rest := in.Rest()
		end := len(rest)
		if i := bytes.IndexByte(rest[from:], '"'); i >= 0 {
			end = from + i
		}
		escapes = escapes || bytes.IndexByte(rest[from:end], '\\') >= 0
		switch {
		case end-1 > tree.MaxText:
			d.fail(tree.ErrTooLong)
		case end == len(rest):
			if from = end; !in.Fill(end + 1) {
				d.truncated()
			}
		case escapes && (end-len(bytes.TrimRight(rest[:end], `\`)))%2 == 1:
			from = end + 1
		default:
			return rest[:end+1], escapes
		}
	}
	return nil, false
}

func (d *decoder) intern(text []byte) tree.Value {
	v := d.doc.String(text)
	if len(text) > 1<<10 {
		d.fail(d.doc.Budget.Err())
	}
	return v
}

func (d *decoder) unescape(quoted []byte) tree.Value {
	v, ok := d.met[string(quoted)]
	if !ok {
		var text string
		if err := json.Unmarshal(quoted, &text); err != nil {
			d.damaged("a string has a bad escape or a control character")
		}
		v = d.remember(quoted, d.intern([]byte(text)))
	}
	d.in.Pos += len(quoted)
	return v
}

func (d *decoder) remember(spelling []byte, v tree.Value) tree.Value {
	if d.doc.Budget.Spend(256 + 2*len(spelling)) {
		d.met[string(spelling)] = v
	}
	d.fail(d.doc.Budget.Err())
	return v
}

// word reads a number or a literal.
func (d *decoder) word() tree.Value {
	const safeDigits = 17 // So many digits always fit a tree.Int.
	rest := d.in.Rest()
	var n int64
	for i, c := range rest[:min(len(rest), safeDigits+1)] {
		if c-'0' <= 9 {
			n = 10*n + int64(c-'0')
			continue
		}
		if i > 0 && !inWord(c) && (i == 1 || rest[0] != '0') {
			d.in.Pos += i
			return tree.Small(n)
		}
		break
	}
	if d.err != nil {
		return 0
	}
	length := 0
	for length <= tree.MaxNumber && d.in.Fill(length+1) && inWord(d.in.Rest()[length]) {
		length++
	}
	v, err := d.parse(d.in.Rest()[:length])
	switch {
	case err == nil:
		d.in.Pos += length
	case length > tree.MaxNumber:
		d.fail(tree.ErrLongNumber)
	case length == len(d.in.Rest()):
		d.truncated()
	default:
		d.expected("a value")
	}
	return v
}

func inWord(c byte) bool { return c-'0' <= 9 || c|0x20-'a' < 26 || c == '-' || c == '+' || c == '.' }

var numberSyntax = regexp.MustCompile(`^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$`)

func (d *decoder) parse(word []byte) (tree.Value, error) {
	switch string(word) {
	case "null":
		return 0, nil
	case "true":
		return tree.True, nil
	case "false":
		return tree.False, nil
	}
	if v, ok := d.met[string(word)]; ok {
		return v, nil
	}
	if n, err := strconv.ParseUint(string(word), 10, 64); err == nil && (word[0] != '0' || len(word) == 1) {
		return d.doc.Uint(n), nil
	}
	v, err := d.number(word)
	if err != nil {
		return 0, err
	}
	return d.remember(word, v), nil
}

func (d *decoder) number(word []byte) (tree.Value, error) {
	switch string(word) {
	case "NaN":
		return d.doc.Float(math.NaN()), nil
	case "Infinity":
		return d.doc.Float(math.Inf(1)), nil
	case "-Infinity":
		return d.doc.Float(math.Inf(-1)), nil
	}
	if len(word) > tree.MaxNumber || !numberSyntax.Match(word) {
		return 0, strconv.ErrSyntax
	}
	if bytes.ContainsAny(word, ".eE") {
		f, err := strconv.ParseFloat(string(word), 64)
		if errors.Is(err, strconv.ErrRange) { // f is infinite
			err = nil
		}
		return d.doc.Float(f), err
	}
	if n, err := strconv.ParseInt(string(word), 10, 64); err == nil {
		return d.doc.Int(n), nil
	}
	return d.doc.Number(word), nil
}

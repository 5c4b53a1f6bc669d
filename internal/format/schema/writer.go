package schema

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// writer writes the model's types to an encoder. It keeps the first thing that is wrong with them.
type writer struct {
	enc tree.Encoder
	err error

	doc    *tree.Doc // It holds the values of every Extra.
	extras map[trace.Extra]*parsedExtra
	// What has been written, by the encoder's number for it.
	stacks map[*trace.Stack]int
	frames map[trace.Frame]int
	values map[tree.Value]int
}

type parsedExtra struct {
	dict  tree.Value
	keys  keySet
	label string // It is empty unless the Extra's user_metadata is a dict.
}

func newWriter() *writer {
	return &writer{
		doc: tree.New(nil, keyNames[:]...), extras: map[trace.Extra]*parsedExtra{"": {}},
		stacks: map[*trace.Stack]int{}, frames: map[trace.Frame]int{}, values: map[tree.Value]int{},
	}
}

func (w *writer) fail(err error) { w.err = cmp.Or(w.err, err) }

// once writes a value the first time, and has the encoder repeat it afterwards.
func once[K comparable](w *writer, written map[K]int, id K, write func()) {
	if ref, ok := written[id]; ok {
		w.enc.Again(ref)
	} else {
		written[id] = w.enc.Keep(write)
	}
}

// list writes a list of items, and stops at an error.
func list[T any](w *writer, items []T, write func(*T)) {
	w.enc.Begin(tree.List)
	for i := 0; i < len(items) && w.err == nil && w.enc.Err() == nil; i++ {
		write(&items[i])
	}
	w.enc.End()
}

func (w *writer) text(s string) {
	if len(s) > tree.MaxText {
		w.fail(tree.ErrTooLong)
		return
	}
	w.enc.String(s)
}

func (w *writer) stack(s *trace.Stack) {
	if len(s.Frames()) == 0 {
		list(w, s.Frames(), nil)
		return
	}
	once(w, w.stacks, s, func() {
		list(w, s.Frames(), func(f *trace.Frame) { once(w, w.frames, *f, func() { w.frame(f) }) })
	})
}

func (w *writer) frame(f *trace.Frame) {
	o := w.begin(f.Extra)
	o.text(keyName, f.Function, usual)
	o.text(keyFilename, f.File, usual)
	o.int(keyLine, int64(f.Line), usual)
	o.end()
}

func (w *writer) parse(extra trace.Extra) *parsedExtra {
	p := w.extras[extra]
	if p != nil {
		return p
	}
	p = &parsedExtra{label: dictLabel(extra)}
	w.extras[extra] = p
	dict, err := pyjson.Decode(input.Of([]byte(extra)), w.doc)
	if err == nil && dict.Kind() != tree.Dict {
		err = errors.New("it is not a JSON object")
	}
	if err != nil {
		w.fail(fmt.Errorf("the Extra %+.40q: %w", extra, err))
		return p
	}
	p.dict = dict
	for name := range w.doc.Pairs(dict) {
		if name.Name() < uint64(keyCount) {
			p.keys.add(key(name.Name()))
		}
	}
	return p
}

// value writes a part of an Extra.
func (w *writer) value(v tree.Value, depth int) {
	write := func() {
		w.enc.Begin(v.Kind())
		for _, item := range w.doc.Items(v) {
			w.value(item, depth+1)
		}
		for name, item := range w.doc.Pairs(v) {
			w.enc.Key(w.doc.Text(name))
			w.value(item, depth+1)
		}
		w.enc.End()
	}
	switch {
	case v.Kind() < tree.List:
		w.doc.Scalar(w.enc, v)
	case depth > maxExtraDepth:
		w.fail(tree.ErrTooDeep)
	case w.doc.IsEmpty(v):
		write()
	default:
		once(w, w.values, v, write)
	}
}

// maxExtraDepth is how deep the containers in an Extra may nest.
const maxExtraDepth = tree.MaxDepth / 2

// presence says when a key is written. Where a file had a value that the model cannot
// hold, or a zero that would be left out, the record's Extra has it and it is written from there.
type presence uint8

const (
	required presence = iota // The key is always written, with the model's value.
	usual                    // The key is always written. If the model's value is zero, the Extra's is preferred.
	optional                 // The key is left out if the model's value is zero.
	derived                  // The key is always written, and the Extra's value is preferred.
)

// object is a dict that is being written.
type object struct {
	*writer
	extra   *parsedExtra
	written keySet
}

func (w *writer) begin(extra trace.Extra) object {
	o := object{writer: w, extra: w.parse(extra)}
	w.enc.Begin(tree.Dict)
	return o
}

// key writes k and returns true, if the model's value is to follow.
func (o *object) key(k key, zero bool, p presence) bool {
	if p == optional && zero || o.extra.keys.has(k) && (p == derived || p == usual && zero) {
		return false
	}
	o.written.add(k)
	o.enc.Key(k.String())
	return true
}

func (o *object) text(k key, s string, p presence) {
	if o.key(k, s == "", p) {
		o.writer.text(s)
	}
}

func (o *object) int(k key, n int64, p presence) {
	if o.key(k, n == 0, p) {
		o.enc.Int(n)
	}
}

func (o *object) uint(k key, n uint64, p presence) {
	if o.key(k, n == 0, p) {
		o.enc.Uint(n)
	}
}

func (o *object) flag(k key, b bool, p presence) {
	if o.key(k, !b, p) {
		o.enc.Bool(b)
	}
}

func (o *object) poolID(k key, id trace.PoolID, p presence) {
	if o.key(k, id == trace.PoolID{}, p) {
		o.enc.Pair(id[0], id[1])
	}
}

func (o *object) stack(s *trace.Stack, p presence) {
	if o.key(keyFrames, len(s.Frames()) == 0, p) {
		o.writer.stack(s)
	}
}

// end writes what the Extra has and the model had not, and closes the dict.
func (o *object) end() {
	for name, v := range o.doc.Pairs(o.extra.dict) {
		if name.Name() < uint64(keyCount) && o.written.has(key(name.Name())) {
			continue
		}
		o.enc.Key(o.doc.Text(name))
		if id, ok := poolID(o.doc, v); ok && name.Name() == uint64(keyPoolID) && id == (trace.PoolID{}) {
			o.enc.Pair(0, 0) // PyTorch has a tuple there, which the Extra's JSON cannot say
		} else {
			o.value(v, 1)
		}
	}
	o.enc.End()
}

// poolID returns the pool that v names, if it is a list of two numbers.
func poolID(doc *tree.Doc, v tree.Value) (id trace.PoolID, ok bool) {
	if v.Kind() != tree.List || doc.Parts(v) > len(id) || doc.Len(v) != len(id) {
		return id, false
	}
	for i, item := range doc.Items(v) {
		if id[i], ok = doc.Bits(item); !ok || item.Kind() == tree.Number {
			return trace.PoolID{}, false
		}
	}
	return id, true
}

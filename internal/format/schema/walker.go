package schema

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// walker builds the model from a document. It keeps the first error, and from then on finds every list empty.
//
// A small pickle can refer to one large list from many places, and so describe more than fits
// in memory. So the walker charges the budget for all that it makes, and for unusual work.
type walker struct {
	doc *tree.Doc
	err error

	stacks   stackSet
	extras   extraSet
	patterns patterns
	// frozen marks a copy that may only call quickEvent, and then changes nothing that it shares.
	frozen bool
}

// entryCost is about what an entry of a map takes, beside what it points to.
const entryCost = 64

// hashedPerWork is how many bytes can be hashed for a unit of work.
const hashedPerWork = 16

func newWalker(doc *tree.Doc) *walker {
	return &walker{doc: doc, stacks: newStackSet(), extras: newExtraSet()}
}

func (w *walker) fail(err error) {
	if w.err == nil {
		w.err = err
	}
}

func (w *walker) spend(n int) bool {
	if !w.doc.Budget.Spend(n) {
		w.err = w.doc.Budget.Err()
	}
	return w.err == nil
}

func (w *walker) work(n int) {
	if !w.doc.Budget.Work(n) {
		w.err = w.doc.Budget.Err()
	}
}

// attempt reports whether read, which reads a part that the figures do not depend on, made sense of it.
func (w *walker) attempt(read func()) bool {
	if w.err != nil {
		return false
	}
	if read(); w.err != nil && !errors.Is(w.err, budget.ErrLimit) {
		w.err = nil
		return false
	}
	return w.err == nil
}

// each returns what read makes of the items of a list, and nil if there are none.
func each[T any](w *walker, list tree.Value, read func(*T, tree.Value)) []T {
	var item T
	n := w.doc.Len(list)
	if n == 0 || list.Kind() != tree.List || !w.spend(n*int(unsafe.Sizeof(item))) {
		return nil
	}
	items := tree.Make[T](n)
	for i, v := range w.doc.Items(list) {
		if read(&items[i], v); w.err != nil {
			return nil
		}
	}
	return items
}

// record is a dict whose keys are being taken for the model. Those that are left make its Extra.
//
// A key that is absent reads as zero. So does one whose value the model cannot hold, and it is left,
// unless it is required, which is an error. A zero that the writer would leave out is left too.
type record struct {
	*walker
	what    string
	dict    tree.Value
	left    keySet
	unknown bool // The dict has keys that the schema does not know.
	values  [keyCount]tree.Value
}

func (w *walker) record(what string, v tree.Value) *record {
	r := &record{walker: w, what: what}
	r.load(v)
	return r
}

// usualKeys is more keys than any of PyTorch's records has.
const usualKeys = 32

// load makes r the record of v.
func (r *record) load(v tree.Value) {
	r.dict, r.left, r.unknown = v, 0, false
	if v.Kind() != tree.Dict {
		r.dict = 0
		r.wrongKind(r.what, v, "a dict")
		return
	}
	for i := range r.doc.Parts(v) {
		keys, values := r.doc.Part(v, i)
		if i > 0 || len(keys) > usualKeys {
			r.work(8 * len(keys))
		}
		for j, name := range keys {
			if k := name.Name(); k < uint64(keyCount) {
				r.left.add(key(k))
				r.values[k] = values[j]
			} else {
				r.unknown = true
			}
		}
	}
}

func (w *walker) wrongKind(what string, v tree.Value, wanted string) {
	for depth := 0; v.Kind() == tree.List && !w.doc.IsEmpty(v); depth++ {
		if depth == tree.MaxDepth {
			w.fail(tree.ErrTooDeep)
			return
		}
		_, items := w.doc.Part(v, 0)
		v = items[0]
	}
	w.fail(fmt.Errorf("%s is not %s", what, wanted))
}

// peek returns the value of a key that is left, and otherwise null.
func (r *record) peek(k key) tree.Value {
	if !r.left.has(k) {
		return 0
	}
	return r.values[k]
}

// take deals with k, whose value is usable or not, and zero or not.
func (r *record) take(k key, p presence, usable, zero bool, wanted string) {
	if usable && (p != optional || !zero) {
		r.left.remove(k)
	} else if p == required {
		r.refuse(k, wanted)
	}
}

func (r *record) refuse(k key, wanted string) {
	if v := r.peek(k); v == 0 {
		r.fail(fmt.Errorf("%s has no %q", r.what, k))
	} else {
		r.wrongKind(fmt.Sprintf("%q of %s", k, r.what), v, wanted)
	}
}

// ifGiven is the presence of a key that may be absent or null, and must otherwise be usable.
func (r *record) ifGiven(k key) presence {
	if r.peek(k) != 0 {
		return required
	}
	r.left.remove(k)
	return usual
}

func (r *record) bits(k key, p presence) uint64 {
	n, ok := r.doc.Bits(r.peek(k))
	r.take(k, p, ok, n == 0, "a 64-bit integer")
	return n
}

func (r *record) int(k key, p presence) int64 {
	v := r.peek(k)
	n, ok := r.doc.Bits(v)
	if v.Kind() == tree.Uint && int64(n) < 0 {
		n, ok = 0, false
	}
	r.take(k, p, ok, n == 0, "a 64-bit integer")
	return int64(n)
}

// size leaves it to check to refuse a required one that is too large.
func (r *record) size(k key, p presence, most device.Size) device.Size {
	n, ok := r.doc.Bits(r.peek(k))
	if n > math.MaxInt64 || p != required && n > uint64(most) {
		n, ok = 0, false
	}
	r.take(k, p, ok, n == 0, "a size")
	return device.Size(n)
}

func (r *record) text(k key, p presence) (s string) {
	v := r.peek(k)
	if v.Kind() == tree.String {
		s = r.doc.Text(v)
	}
	r.take(k, p, v.Kind() == tree.String, s == "", "a string")
	return s
}

func (r *record) flag(k key, p presence) bool {
	v := r.peek(k)
	set := v == tree.True || v == tree.Small(1)
	r.take(k, p, set || v == tree.False, !set, "true or false")
	return set
}

func (r *record) poolID(k key, p presence) trace.PoolID {
	id, ok := poolID(r.doc, r.peek(k))
	r.take(k, p, ok, id == trace.PoolID{}, "a pair of integers")
	return id
}

// list returns a list that may be absent or null, as null.
func (r *record) list(k key) tree.Value {
	v := r.peek(k)
	r.take(k, r.ifGiven(k), v.Kind() == tree.List, false, "a list")
	return v
}

// optionalList reads a list that the figures do not depend on, and leaves it if it is empty or odd.
func optionalList[T any](r *record, k key, read func(tree.Value) []T) (items []T) {
	if v := r.peek(k); v.Kind() != tree.List || !r.attempt(func() { items = read(v) }) || len(items) == 0 {
		return nil
	}
	r.left.remove(k)
	return items
}

// expect takes a key whose value follows from others, if it is that value.
func (r *record) expect(k key, want device.Size) {
	n, ok := r.doc.Bits(r.peek(k))
	r.take(k, derived, ok && n == uint64(want), false, "")
}

// choice reports whether k is yes, and leaves it unless it is that or no.
func (r *record) choice(k key, yes, no string) bool {
	s := r.doc.Text(r.peek(k))
	r.take(k, derived, s == yes || s == no, false, "")
	return s == yes
}

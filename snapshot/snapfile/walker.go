package snapfile

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/unpickle"
	"github.com/segalloc/segalloc/trace"
)

// walker reads typed fields out of a document. It keeps the first error, and
// from then on finds every container empty.
type walker struct {
	doc *unpickle.Document
	// budget is how many more values may be visited. A small file can refer to one
	// large list from many places, and so describe more than fits in memory.
	budget int
	stacks map[string]*trace.Stack
	err    error
}

func newWalker(doc *unpickle.Document) *walker {
	return &walker{doc: doc, stacks: map[string]*trace.Stack{}, budget: 32*doc.Opcodes + 1024}
}

func (w *walker) fail(err error) {
	if w.err == nil {
		w.err = err
	}
}

func (w *walker) items(v unpickle.Value) []unpickle.Value {
	items := w.doc.Items(v)
	if w.budget -= len(items); w.budget < 0 {
		w.fail(errors.New("it repeats the same parts far more often than a snapshot does"))
	}
	if w.err != nil {
		return nil
	}
	return items
}

// record is a dict with string keys. A key that is absent or None reads as zero.
type record struct {
	walker *walker
	what   string
	pairs  []unpickle.Value
}

func (w *walker) record(what string, v unpickle.Value) record {
	if v.Kind != unpickle.Dict {
		w.fail(fmt.Errorf("%s is not a dict", what))
	}
	return record{w, what, w.items(v)}
}

func (r record) get(key string) unpickle.Value {
	for i := len(r.pairs) - 2; i >= 0; i -= 2 { // the last setting of a key wins
		if r.walker.doc.Text(r.pairs[i]) == key {
			return r.pairs[i+1]
		}
	}
	return unpickle.Value{}
}

func (r record) has(key string) bool { return r.get(key).Kind != unpickle.None }

func (r record) require(keys ...string) {
	for _, key := range keys {
		if !r.has(key) {
			r.walker.fail(fmt.Errorf("%s has no %q", r.what, key))
		}
	}
}

// checked returns v, the value of key, if ok or absent, and otherwise fails.
func (r record) checked(key string, v unpickle.Value, ok bool, wanted string) unpickle.Value {
	if !ok && v.Kind != unpickle.None {
		r.walker.fail(fmt.Errorf("%q of %s is not %s", key, r.what, wanted))
		return unpickle.Value{}
	}
	return v
}

func (r record) bits(key string) uint64 {
	v := r.get(key)
	return r.checked(key, v, v.Kind == unpickle.Int || v.Kind == unpickle.Uint, "a 64-bit integer").Bits()
}

func (r record) size(key string) device.Size {
	v := r.get(key)
	return device.Size(r.checked(key, v, v.Kind == unpickle.Int && int64(v.Bits()) >= 0, "a size").Bits())
}

func (r record) text(key string) string {
	v := r.get(key)
	return r.walker.doc.Text(r.checked(key, v, v.Kind == unpickle.String, "a string"))
}

func (r record) list(key string) []unpickle.Value {
	v := r.get(key)
	return r.walker.items(r.checked(key, v, v.Kind == unpickle.List, "a list"))
}

package schema

import (
	"errors"
	"slices"

	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// extraSet makes each Extra, and each Recorded, once.
type extraSet struct {
	pairs   []tree.Value // These are the keys and values that a record has left.
	byPairs map[string]trace.Extra
	byText  map[trace.Extra]trace.Extra
	records map[trace.Recorded]*trace.Recorded
	labels  map[*trace.Recorded]string // These are the labels of the events whose user_metadata is a dict.

	text *pyjson.Encoder
	paid int // The budget has been charged for so many bytes of text's buffer.
}

func newExtraSet() extraSet {
	return extraSet{
		byPairs: map[string]trace.Extra{}, byText: map[trace.Extra]trace.Extra{},
		records: map[trace.Recorded]*trace.Recorded{}, labels: map[*trace.Recorded]string{},
		text: pyjson.NewEncoder(nil),
	}
}

// extra returns the keys that are left.
func (r *record) extra() trace.Extra {
	s := &r.extras
	if r.left == 0 && !r.unknown || r.err != nil {
		return ""
	}
	pairs := s.pairs[:0]
	for i := range r.doc.Parts(r.dict) {
		keys, values := r.doc.Part(r.dict, i)
		if n := 2 * (len(pairs) + 2*len(keys)); n > 2*cap(pairs) {
			if !r.spend(8 * n) {
				return ""
			}
			pairs = append(make([]tree.Value, 0, n), pairs...)
		}
		for j, name := range keys {
			if k := name.Name(); k >= uint64(keyCount) || r.left.has(key(k)) {
				pairs = append(pairs, name, r.doc.Contents(values[j]))
			}
		}
	}
	s.pairs = pairs
	extra := s.byPairs[string(tree.Bytes(pairs))]
	if extra == "" {
		extra = r.newExtra(pairs)
		s.byPairs[string(tree.Bytes(pairs))] = extra
	}
	return extra
}

func (w *walker) newExtra(pairs []tree.Value) trace.Extra {
	s := &w.extras
	s.text.Begin(tree.Dict)
	for pair := range slices.Chunk(pairs, 2) {
		w.renderPair(pair[0], pair[1], 1)
	}
	s.text.End()
	text := s.text.Take()
	w.fail(s.text.Err())
	w.spend(entryCost + 8*len(pairs))
	w.work(len(text))
	extra := s.byText[trace.Extra(text)]
	if extra == "" {
		if !w.spend(2*entryCost + len(text)) {
			return ""
		}
		extra = trace.Extra(text)
		s.byText[extra] = extra
	}
	return extra
}

func (w *walker) renderPair(name, v tree.Value, depth int) {
	text, ok := w.doc.KeyText(name)
	if id, isPool := poolID(w.doc, name); isPool {
		text = id.String()
	} else if !ok {
		w.fail(errors.New("a dict has a tuple for a key"))
	}
	if w.err == nil {
		w.extras.text.Key(text)
		w.render(v, depth)
	}
}

// render writes v as JSON.
func (w *walker) render(v tree.Value, depth int) {
	s := &w.extras
	if n := s.text.Len(); n > s.paid {
		w.spend(5 * (n - s.paid)) // a buffer that grows leaves garbage
		s.paid = n
	}
	switch {
	case w.err != nil:
	case v.Kind() < tree.List:
		w.doc.Scalar(s.text, v)
	case depth > maxExtraDepth:
		w.fail(tree.ErrTooDeep)
	default:
		s.text.Begin(v.Kind())
		for _, item := range w.doc.Items(v) {
			if w.render(item, depth+1); w.err != nil {
				break
			}
		}
		for name, item := range w.doc.Pairs(v) {
			if w.renderPair(name, item, depth+1); w.err != nil {
				break
			}
		}
		s.text.End()
	}
}

// recorded returns what only the file says about an event. action is empty, unless it is unknown.
func (r *record) recorded(action string, pool trace.PoolID) *trace.Recorded {
	want := trace.Recorded{Action: action, PoolID: pool, Extra: r.extra()}
	if want == (trace.Recorded{}) {
		return nil
	}
	r.work((len(want.Action) + len(want.Extra)) / hashedPerWork)
	if r.extras.records[want] == nil && r.spend(3*entryCost) {
		r.extras.records[want] = new(want)
	}
	return r.extras.records[want]
}

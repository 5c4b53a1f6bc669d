package snapfile

import (
	"errors"
	"slices"

	"github.com/segalloc/segalloc/snapshot/snapfile/internal/jsontext"
	"github.com/segalloc/segalloc/snapshot/snapfile/internal/tree"
	"github.com/segalloc/segalloc/trace"
)

// extraSet makes each Extra, and each Recorded, once.
type extraSet struct {
	pairs   []tree.Value // the keys and values that a record has left
	recent  [4]recentExtra
	oldest  int
	byPairs map[string]*sharedExtra
	byText  map[trace.Extra]*sharedExtra
	none    sharedExtra
	records map[recordedKey]*trace.Recorded

	text *jsontext.Encoder
	paid int // the size that its buffer has been charged for
}

type recentExtra struct {
	pairs []tree.Value
	extra *sharedExtra
}

type sharedExtra struct {
	text     trace.Extra
	recorded *trace.Recorded // the latest that has it
}

type recordedKey struct {
	action tree.Value
	pool   trace.PoolID
	extra  *sharedExtra
}

func newExtraSet() extraSet {
	return extraSet{
		byPairs: map[string]*sharedExtra{}, byText: map[trace.Extra]*sharedExtra{},
		records: map[recordedKey]*trace.Recorded{}, text: jsontext.NewEncoder(nil),
	}
}

// extra returns the keys that are left.
func (r *record) extra() trace.Extra { return r.sharedExtra().text }

func (r *record) sharedExtra() *sharedExtra {
	s := &r.extras
	if r.left == 0 && !r.unknown || r.err != nil {
		return &s.none
	}
	pairs := s.pairs[:0]
	for i := range r.doc.Parts(r.dict) {
		keys, values := r.doc.Part(r.dict, i)
		if i > 0 && !r.spend(64*len(keys)) {
			return &s.none
		}
		for j, name := range keys {
			if k := name.Name(); k >= uint64(keyCount) || r.left.has(key(k)) {
				pairs = append(pairs, name, r.doc.Contents(values[j]))
			}
		}
	}
	s.pairs = pairs
	for i := range s.recent {
		if slices.Equal(s.recent[i].pairs, pairs) {
			return s.recent[i].extra
		}
	}
	extra := s.byPairs[string(tree.Bytes(pairs))]
	if extra == nil {
		extra = r.newExtra(pairs)
		s.byPairs[string(tree.Bytes(pairs))] = extra
	}
	s.oldest = (s.oldest + 1) % len(s.recent)
	s.recent[s.oldest] = recentExtra{append(s.recent[s.oldest].pairs[:0], pairs...), extra}
	return extra
}

func (w *walker) newExtra(pairs []tree.Value) *sharedExtra {
	s := &w.extras
	s.text.Begin(tree.Dict)
	for pair := range slices.Chunk(pairs, 2) {
		w.renderPair(pair[0], pair[1], 1)
	}
	s.text.End()
	text := s.text.Take()
	w.fail(s.text.Err())
	w.spend(entryCost + 8*len(pairs) + len(text)/8) // the text is work, even if it is not kept
	extra := s.byText[trace.Extra(text)]
	if extra == nil {
		if !w.spend(2*entryCost + len(text)) {
			return &s.none
		}
		extra = &sharedExtra{text: trace.Extra(text)}
		s.byText[extra.text] = extra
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

// recorded returns what only the file says about an event. action is null, unless it is unknown.
func (r *record) recorded(action tree.Value, pool trace.PoolID) *trace.Recorded {
	extra := r.sharedExtra()
	want := trace.Recorded{Action: r.doc.Text(action), PoolID: pool, Extra: extra.text}
	if want == (trace.Recorded{}) {
		return nil
	}
	if last := extra.recorded; last != nil && last.PoolID == pool && last.Action == "" && action == 0 {
		return last
	}
	id := recordedKey{action, pool, extra}
	if extra.recorded = r.extras.records[id]; extra.recorded == nil {
		r.spend(3 * entryCost)
		extra.recorded = new(want)
		r.extras.records[id] = extra.recorded
	}
	return extra.recorded
}

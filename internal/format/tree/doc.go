package tree

import (
	"hash/maphash"
	"iter"

	"github.com/segalloc/segalloc/internal/format/budget"
)

// Doc is the store behind values. Building one never fails: it charges
// its Budget, and the builder must stop soon after that has an error.
type Doc struct {
	Budget *budget.Budget

	arena  []*[ChunkSize]Value
	slab   slab[Value]
	end    int // The arena is used up to here.
	nodes  Column[run]
	chains [][]run // Each container of more than one run has a chain.
	texts  Column[string]

	seed                  maphash.Seed
	knownTexts, knownRuns table
	shapes                [16]struct { // This caches the keys of the latest dicts, by their number.
		keys []Value
		run  run
	}
	short [256]shortText // This caches the latest short strings, by a cheap hash.
}

// Batch is the most items, or pairs, in a run.
const Batch = 1024

// run is a place in the arena and a length; or, with chainFlag, an index into chains.
// A dict's run is the run of its keys, then its values. The zero run is empty.
type run uint64

const (
	lengthBits = 11
	chainFlag  = 1 << 59
)

// New returns an empty document whose first strings are names, which must differ.
func New(b *budget.Budget, names ...string) *Doc {
	d := &Doc{Budget: b, seed: maphash.MakeSeed()}
	d.knownTexts.slots, d.knownRuns.slots = make([]slot, 256), make([]slot, 256)
	for _, name := range names {
		d.String([]byte(name))
	}
	return d
}

func (d *Doc) words(r run) []Value {
	at := uint(r >> lengthBits)
	return d.arena[at/ChunkSize][at%ChunkSize:][:r&(1<<lengthBits-1)]
}

// room returns the run that n words at the end of the arena would be, and does not take it.
func (d *Doc) room(n int) run {
	if d.end+n >= len(d.arena)*ChunkSize {
		d.end = len(d.arena) * ChunkSize
		d.arena = append(d.arena, d.slab.chunk(len(d.arena), d.Budget))
	}
	return run(d.end<<lengthBits | n)
}

func (d *Doc) store(words []Value) run {
	r := d.room(len(words))
	d.end += copy(d.words(r), words)
	return r
}

// newRun stores up to a batch of items, or of keys and values in turn.
func (d *Doc) newRun(k Kind, items []Value) run {
	if len(items) == 0 {
		return 0
	}
	if k == List {
		return d.share(items)
	}
	shape := d.shape(items)
	r := d.room(1 + len(items)/2)
	words := d.words(r)
	words[0] = Value(shape)
	var all Value
	for i := 1; i < len(words); i++ {
		v := items[2*i-1]
		words[i], all = v, all|v
	}
	// An open container makes a dict one of a kind. So does an address or a time, in one larger than a frame.
	if all&openFlag != 0 || all>>28 != 0 && len(items) > 6 {
		d.end += len(words)
		return r
	}
	return d.share(words)
}

// Seal returns a List of items, or a Dict of keys and values in turn, that is complete.
func (d *Doc) Seal(k Kind, items []Value) Value {
	if len(items) <= Batch {
		return pack(k, uint64(d.newRun(k, items)))
	}
	v := d.Open(k)
	d.Extend(v, items)
	return v
}

// Open returns an empty List or Dict that can be added to.
func (d *Doc) Open(k Kind) Value {
	d.nodes.Add(0, d.Budget)
	return pack(k, uint64(d.nodes.Len()-1)) | openFlag
}

// Extend adds items, or keys and values in turn, to an open container.
func (d *Doc) Extend(v Value, items []Value) {
	node := int(v.payload())
	if len(items) <= Batch && d.nodes.At(node) == 0 {
		d.nodes.Set(node, d.newRun(v.Kind(), items))
		return
	}
	for len(items) > 0 && d.Budget.Err() == nil {
		n := min(len(items), Batch)
		r := d.newRun(v.Kind(), items[:n])
		items = items[n:]
		switch have := d.nodes.At(node); {
		case have == 0:
			d.nodes.Set(node, r)
		case have&chainFlag == 0:
			d.Budget.Spend(128)
			d.nodes.Set(node, chainFlag|run(len(d.chains)))
			d.chains = append(d.chains, []run{have, r})
		default:
			d.Budget.Spend(32) // a slice that grows leaves garbage
			d.chains[have&^chainFlag] = append(d.chains[have&^chainFlag], r)
		}
	}
}

// Contents returns v as it is now. Containers with equal Contents hold the same values.
func (d *Doc) Contents(v Value) Value {
	if v&openFlag == 0 {
		return v
	}
	return pack(v.Kind(), uint64(d.nodes.At(int(v.payload()))))
}

// IsEmpty reports whether v is a container with nothing in it.
func (d *Doc) IsEmpty(v Value) bool { return v.Kind() >= List && d.Contents(v).payload() == 0 }

// Parts returns how many runs a container has.
func (d *Doc) Parts(v Value) int {
	r := run(d.Contents(v).payload())
	if r&chainFlag != 0 {
		return len(d.chains[r&^chainFlag])
	}
	return int(min(r, 1))
}

// Part returns run i of a container. A list has no keys.
func (d *Doc) Part(v Value, i int) (keys, values []Value) {
	r := run(d.Contents(v).payload())
	if r&chainFlag != 0 {
		r = d.chains[r&^chainFlag][i]
	}
	words := d.words(r)
	if v.Kind() == List {
		return nil, words
	}
	return d.words(run(words[0])), words[1:]
}

// SmallDict returns the keys and values of v, if it is a dict of one run.
func (d *Doc) SmallDict(v Value) (keys, values []Value, ok bool) {
	r := run(d.Contents(v).payload())
	if v.Kind() != Dict || r == 0 || r&chainFlag != 0 {
		return nil, nil, false
	}
	words := d.words(r)
	return d.words(run(words[0])), words[1:], true
}

// Len returns the number of items or pairs in a container, and 0 for another kind.
func (d *Doc) Len(v Value) (n int) {
	if v.Kind() < List {
		return 0
	}
	for i := range d.Parts(v) {
		_, values := d.Part(v, i)
		n += len(values)
	}
	return n
}

// Items yields the items of a list with their places, and nothing for another kind.
func (d *Doc) Items(v Value) iter.Seq2[int, Value] {
	return func(yield func(int, Value) bool) {
		if v.Kind() != List {
			return
		}
		n := 0
		for i := range d.Parts(v) {
			_, values := d.Part(v, i)
			for _, item := range values {
				if !yield(n, item) {
					return
				}
				n++
			}
		}
	}
}

// Pairs yields the keys and values of a dict, and nothing for another kind. A key may recur.
func (d *Doc) Pairs(v Value) iter.Seq2[Value, Value] {
	return func(yield func(Value, Value) bool) {
		if v.Kind() != Dict {
			return
		}
		for i := range d.Parts(v) {
			keys, values := d.Part(v, i)
			for j, key := range keys {
				if !yield(key, values[j]) {
					return
				}
			}
		}
	}
}

package tree

import (
	"bytes"
	"hash/maphash"
	"slices"
	"unicode/utf8"
	"unsafe"
)

// table finds things by their hash. It holds one for each hash, and the caller checks it.
type table struct {
	slots []slot
	used  int
}

type slot struct{ hash, item uint64 } // The hash is odd, unless the slot is empty.

func (t *table) find(hash uint64) *slot {
	mask := uint64(len(t.slots) - 1)
	for i := hash >> 1; ; i++ {
		if s := &t.slots[i&mask]; s.hash == hash || s.hash == 0 {
			return s
		}
	}
}

func (d *Doc) remember(t *table, s *slot, hash, item uint64) {
	*s = slot{hash, item}
	if t.used++; 2*t.used <= len(t.slots) {
		return
	}
	if !d.Budget.Spend(2 * len(t.slots) * int(unsafe.Sizeof(*s))) {
		clear(t.slots) // The document is about to be abandoned, so nothing is lost.
		t.used = 0
		return
	}
	old := t.slots
	t.slots = make([]slot, 2*len(old))
	for _, s := range old {
		if s.hash != 0 {
			*t.find(s.hash) = s
		}
	}
}

type shortText struct {
	text  string
	value Value
}

// String returns the value of text, with U+FFFD for whatever is not UTF-8.
func (d *Doc) String(text []byte) Value {
	const short = 16 // Keys and actions are no longer than this.
	n := len(text)
	if n == 0 || n > short {
		return d.intern(text)
	}
	latest := &d.short[byte(n)*29+text[0]*7+text[n-1]]
	if latest.text != string(text) {
		latest.value = d.intern(text)
		latest.text = d.Text(latest.value)
	}
	return latest.value
}

func (d *Doc) intern(text []byte) Value {
	hash := maphash.Bytes(d.seed, text) | 1
	s := d.knownTexts.find(hash)
	if s.hash != 0 && d.texts.At(int(s.item)) == string(text) {
		return pack(String, s.item)
	}
	if !utf8.Valid(text) {
		return d.String(bytes.ToValidUTF8(text, []byte("\ufffd")))
	}
	index := uint64(d.texts.Len())
	d.Budget.Spend(len(text) + len(text)/8 + 8)
	d.texts.Add(string(text), d.Budget)
	d.remember(&d.knownTexts, s, hash, index)
	return pack(String, index)
}

// Bytes returns the memory of values, for use as a key.
func Bytes(values []Value) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 8*len(values))
}

// share is store for words that may have been stored before.
func (d *Doc) share(words []Value) run {
	hash := maphash.Bytes(d.seed, Bytes(words)) | 1
	s := d.knownRuns.find(hash)
	if s.hash != 0 && bytes.Equal(Bytes(d.words(run(s.item))), Bytes(words)) {
		return run(s.item)
	}
	r := d.store(words)
	d.remember(&d.knownRuns, s, hash, uint64(r))
	return r
}

// shape returns the run of the keys in pairs.
func (d *Doc) shape(pairs []Value) run {
	recent := &d.shapes[len(pairs)/2%len(d.shapes)]
	same := 2*len(recent.keys) == len(pairs)
	for i := 0; same && i < len(recent.keys); i++ {
		same = recent.keys[i] == pairs[2*i]
	}
	if !same {
		recent.keys = recent.keys[:0]
		for pair := range slices.Chunk(pairs, 2) {
			recent.keys = append(recent.keys, pair[0])
		}
		recent.run = d.share(recent.keys)
	}
	return recent.run
}

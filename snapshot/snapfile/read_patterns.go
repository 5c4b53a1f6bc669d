package snapfile

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot/snapfile/internal/tree"
	"github.com/segalloc/segalloc/trace"
)

// patterns is the quick way to read events. Nearly every event differs from some earlier one
// only in its address, size, time and stack, so it is a copy of that one with those filled in.
type patterns struct {
	known [1 << patternBits]pattern // by hash
	words [2 * usualKeys]tree.Value
}

const patternBits = 8

type pattern struct {
	words []tree.Value // keys and values in turn, with anyValue for those that are filled in
	event trace.Event
}

// anyValue is no value of a document's.
const anyValue = ^tree.Value(0)

// positive returns a number that any event may have as its size or time, and anyValue; or else 0 and v.
func positive(v tree.Value) (uint64, tree.Value) {
	if n := v.Small(); 0 < n && n <= maxSize {
		return uint64(n), anyValue
	}
	return 0, v
}

// quickEvent reads v into e, and returns true, if it fits a pattern. If not,
// it may return a pattern that lacks only its event, for the caller to set.
func (w *walker) quickEvent(e *trace.Event, v tree.Value) (*pattern, bool) {
	keys, values, ok := w.doc.SmallDict(v)
	if !ok || len(keys) > usualKeys {
		return nil, false
	}
	var (
		addr, size, micros uint64
		stack              *trace.Stack
		seen               keySet
		hash               uint64
	)
	words := w.patterns.words[:2*len(keys)]
	for i, name := range keys {
		v := values[i]
		if k := key(name.Name()); name.Name() < uint64(keyCount) {
			if seen.has(k) || k == keySeq {
				return nil, false
			}
			seen.add(k)
			switch k {
			case keyAddr:
				if addr, _ = w.doc.Bits(v); addr > 0 {
					v = anyValue
				}
			case keySize:
				size, v = positive(v)
			case keyTime:
				micros, v = positive(v)
			case keyFrames:
				if stack = w.stack(v); stack != nil {
					v = anyValue
				}
			default:
			}
		}
		if v != anyValue {
			v = w.doc.Contents(v)
		}
		words[2*i], words[2*i+1] = name, v
		hash = (hash ^ uint64(v)) * 0x9e3779b97f4a7c15
	}
	p := &w.patterns.known[hash>>(64-patternBits)]
	if !slices.Equal(p.words, words) {
		p.words = append(p.words[:0], words...)
		return p, false
	}
	*e = p.event
	e.Stack = stack
	if addr > 0 {
		e.Addr = device.Ptr(addr)
	}
	if size > 0 {
		e.Size = device.Size(size)
	}
	if micros > 0 {
		e.UnixMicro = int64(micros)
	}
	return p, true
}

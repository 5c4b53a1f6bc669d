package schema

import (
	"math/bits"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// patterns is the quick way to read events. Nearly every event differs from some earlier one
// only in its address, size, time and stack, so it is a copy of that one with those filled in.
type patterns struct {
	layouts [usualKeys + 1]layout     // the latest, by its number of keys
	known   [1 << patternBits]pattern // by hash
	rest    [usualKeys]tree.Value
}

const patternBits = 8

// layout is where the values that are filled in are, for some keys. It has -1 for those that are absent.
type layout struct {
	keys                     *tree.Value // the first; the document stores equal keys once
	addr, size, time, frames int
	slow                     bool // a key recurs, or the event has its own Seq
}

func layoutOf(keys []tree.Value) layout {
	l := layout{keys: &keys[0], addr: -1, size: -1, time: -1, frames: -1}
	var seen keySet
	for i, name := range keys {
		if name.Name() >= uint64(keyCount) {
			continue
		}
		k := key(name.Name())
		l.slow = l.slow || seen.has(k) || k == keySeq
		seen.add(k)
		switch k {
		case keyAddr:
			l.addr = i
		case keySize:
			l.size = i
		case keyTime:
			l.time = i
		case keyFrames:
			l.frames = i
		default:
		}
	}
	return l
}

type pattern struct {
	keys   *tree.Value
	filled uint64 // a bit for each value that is filled in
	rest   []tree.Value
	event  trace.Event
}

// quickEvent reads v into e, and returns true, if it fits a pattern. If not,
// it may return a pattern that lacks only its event, for the caller to set.
func (w *walker) quickEvent(e *trace.Event, v tree.Value) (*pattern, bool) {
	keys, values, ok := w.doc.SmallDict(v)
	if !ok || len(keys) > usualKeys {
		return nil, false
	}
	l := &w.patterns.layouts[len(keys)]
	if l.keys != &keys[0] {
		*l = layoutOf(keys)
	}
	if l.slow {
		return nil, false
	}
	// Zeros and odd values are part of the pattern, since they may belong in the Extra.
	var (
		addr, filled uint64
		size, micros int64
		stack        *trace.Stack
	)
	if l.addr >= 0 {
		if addr, _ = w.doc.Bits(values[l.addr]); addr > 0 {
			filled |= 1 << (l.addr & 63)
		}
	}
	if l.size >= 0 {
		if n := values[l.size].Small(); 0 < n && n <= maxSize {
			size, filled = n, filled|1<<(l.size&63)
		}
	}
	if l.time >= 0 {
		if micros = values[l.time].Small(); micros != 0 {
			filled |= 1 << (l.time & 63)
		}
	}
	if l.frames >= 0 {
		if stack = w.stack(values[l.frames]); stack != nil {
			filled |= 1 << (l.frames & 63)
		}
	}
	rest := w.patterns.rest[:0]
	hash := filled
	for left := (1<<(len(values)&63) - 1) &^ filled; left != 0; left &= left - 1 {
		v := w.doc.Contents(values[bits.TrailingZeros64(left)])
		rest, hash = append(rest, v), 31*hash+uint64(v)
	}
	p := &w.patterns.known[hash*0x9e3779b97f4a7c15>>(64-patternBits)]
	if p.keys != l.keys || p.filled != filled || !slices.Equal(p.rest, rest) {
		if w.frozen {
			return nil, false
		}
		p.keys, p.filled, p.rest = l.keys, filled, append(p.rest[:0], rest...)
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
	if micros != 0 {
		e.UnixMicro = micros
	}
	return p, true
}

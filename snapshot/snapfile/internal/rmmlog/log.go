// Package rmmlog reads the CSV log of RMM's logging adaptor, as RMM writes it or as a spreadsheet saves it.
package rmmlog

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/trace"
)

// call is one row, in less memory than its events.
type call struct {
	action trace.Action // Alloc, FreeRequested or OOM
	addr   device.Ptr
	size   device.Size
	stream device.StreamID
	micros int64
}

// reader is a log being read.
type reader struct {
	*Header
	budget    *budget.Budget
	checkSize func(device.Size) error

	calls   tree.Column[call]
	events  int
	live    map[device.Ptr]bool // false once it is freed
	streams map[device.StreamID]bool
	clock   clock
}

const (
	maxStreams = 4096
	eventCost  = int(unsafe.Sizeof(trace.Event{}))
	rowWork    = 128
	entryCost  = 64 // of a map
)

// Read returns the events of the log in in, which has the header h. A free gives two, as
// in PyTorch. Errors name their line. checkSize vets the size of each allocation and free.
func Read(in *input.Window, h *Header, b *budget.Budget, checkSize func(device.Size) error) ([]trace.Event, error) {
	r := &reader{Header: h, budget: b, checkSize: checkSize, live: map[device.Ptr]bool{}, streams: map[device.StreamID]bool{0: true}}
	in.Pos += h.length
	text := &lines{in: in, afterCR: h.afterCR}
	rows := newCSV(text, h.separator)
	for line := h.line; ; {
		text.sinceRow = 0
		start := rows.InputOffset()
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return r.finish(), nil
		}
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, cmp.Or(text.err, fmt.Errorf("line %d: %w", h.line+bad.StartLine, bad.Err))
		}
		if err != nil {
			return nil, fmt.Errorf("after line %d: %w", line, err)
		}
		line, _ = rows.FieldPos(0)
		line += h.line
		const usual = 128 // bytes in a row; more are charged for, so that endless padding is refused too
		b.Work(8 * max(int(rows.InputOffset()-start)-usual, 0))
		if err := cmp.Or(r.add(row), b.Err()); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
}

func filled(field string) bool { return strings.TrimSpace(field) != "" }

func (r *reader) add(row []string) (err error) {
	r.budget.Work(rowWork)
	switch need := max(r.action, r.pointer, r.size, r.stream) + 1; {
	case !slices.ContainsFunc(row, filled), strings.HasPrefix(row[0], "#") && (len(row) < need || !errorCell.MatchString(row[0])): // a comment
		return nil
	case len(row) < need:
		return fmt.Errorf("only %d of %d fields; the log may be truncated", len(row), need)
	case len(row) > r.width && slices.ContainsFunc(row[r.width:], filled):
		return fmt.Errorf("%d fields under a header of %d; a number may have a %q in it, without quotes", len(row), r.width, r.separator)
	}
	var c call
	switch normal(row[r.action]) {
	case "allocate":
		c.action = trace.Alloc
	case "free":
		c.action = trace.FreeRequested
	case "allocate failure":
		c.action = trace.OOM
	case "action": // the header again, in logs that were joined
		return nil
	default:
		return fmt.Errorf("the action %+.40q is not allocate, free or allocate failure", row[r.action])
	}
	if err := r.parse(&c, row); err != nil {
		return err
	}
	if err := r.follow(c); err != nil {
		return err
	}
	events := 1
	if c.action == trace.FreeRequested {
		events = 2
	}
	r.events += events
	r.budget.Spend(events * eventCost)
	r.calls.Add(c, r.budget)
	return nil
}

func (r *reader) parse(c *call, row []string) error {
	pointer, badPointer := parseHex("pointer", row[r.pointer])
	stream, badStream := parseHex("stream", row[r.stream])
	size, badSize := parseSize(row[r.size])
	c.size, c.stream = size, device.StreamID(stream)
	if 0 <= r.time && r.time < len(row) {
		c.micros = r.clock.read(row[r.time])
	} else {
		r.clock.broken = true
	}
	if c.action == trace.OOM { // it has no pointer
		return cmp.Or(badStream, badSize)
	}
	c.addr = device.Ptr(pointer)
	return cmp.Or(badPointer, badStream, badSize, r.checkSize(size))
}

// follow refuses what no run of a program gives. Sorting a sheet does.
func (r *reader) follow(c call) error {
	if !r.streams[c.stream] && c.action == trace.Alloc {
		if r.streams[c.stream] = true; len(r.streams) > maxStreams {
			return fmt.Errorf("more than %d streams", maxStreams)
		}
	}
	live, seen := r.live[c.addr]
	switch {
	case c.action == trace.Alloc && c.addr == 0 && c.size > 0:
		return fmt.Errorf("%v were allocated at a null pointer", c.size)
	case c.addr == 0:
		return nil
	case c.action == trace.Alloc && live:
		return fmt.Errorf("%v is allocated again before it is freed", c.addr)
	case c.action == trace.FreeRequested && seen && !live:
		return fmt.Errorf("%v is freed twice", c.addr)
	case !seen:
		r.budget.Spend(entryCost)
	}
	r.live[c.addr] = c.action == trace.Alloc
	return nil
}

func (r *reader) finish() []trace.Event {
	events := make([]trace.Event, 0, r.events)
	for i := range r.calls.Len() {
		c := r.calls.At(i)
		e := trace.Event{Seq: uint64(len(events) + 1), Action: c.action, Addr: c.addr, Size: c.size, Stream: c.stream}
		if !r.clock.broken {
			e.UnixMicro = c.micros
		}
		if events = append(events, e); c.action == trace.FreeRequested {
			e.Seq, e.Action = e.Seq+1, trace.FreeCompleted
			events = append(events, e)
		}
	}
	return events
}

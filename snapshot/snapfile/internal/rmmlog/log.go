// Package rmmlog reads the CSV log of RMM's logging adaptor.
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
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/snapshot"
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
	budget *budget.Budget
	sum    schema.Sum
	notes  []string

	calls     tree.Column[call]
	events    int
	live      map[device.Ptr]bool // An address maps to false once it has been freed.
	streams   map[device.StreamID]bool
	clock     clock
	spellings map[string]bool // These are the streams as the log spells them, up to maxStreams.
	cutLine   int             // This is the line of a row that is cut short, which must be the last row, or 0.
}

const (
	maxStreams = 4096
	eventCost  = int(unsafe.Sizeof(trace.Event{}))
	rowWork    = 128
	entryCost  = 64 // An entry of a map takes about so many bytes.
)

// Read returns the log in in, which has the header h. A free gives two events, as in PyTorch. Errors name their line.
//
// RMM does not flush its log, so that of a program which was killed ends in mid-row. Such a row is left out, with a note.
func Read(in *input.Window, h *Header, b *budget.Budget) (*snapshot.Snapshot, error) {
	r := &reader{Header: h, budget: b, live: map[device.Ptr]bool{}, streams: map[device.StreamID]bool{0: true}, spellings: map[string]bool{}}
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
		if r.cutLine != 0 && !isBlank(row) {
			return nil, fmt.Errorf("line %d: it has fewer than %d fields", r.cutLine, r.needed())
		}
		lacksEnd := text.endsAt(rows.InputOffset()) && text.last != '\n' && text.last != '"'
		if r.isCut(row, lacksEnd, line) {
			r.cutLine = line
			continue
		}
		const usual = 128 // A row's bytes beyond these are charged for, so that endless padding is refused too.
		b.Work(8 * max(int(rows.InputOffset()-start)-usual, 0))
		if err := cmp.Or(r.add(row), b.Err()); err != nil {
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
}

func filled(field string) bool { return strings.TrimSpace(field) != "" }

// needed is how many fields a row must have.
func (h *Header) needed() int { return max(h.action, h.pointer, h.size, h.stream) + 1 }

// isBlank reports whether a row is empty or a comment. A comment has too few fields to be a call.
func isBlank(row []string) bool {
	const fieldsOfCall = 4
	count := 0
	for _, field := range row {
		if filled(field) {
			count++
		}
	}
	return count == 0 || count < fieldsOfCall && strings.HasPrefix(row[0], "#")
}

// isCut reports whether a row has lost a part that matters.
//
// A last row that lacks a line end may be whole, since editors drop that. RMM's last
// field is the stream, so such a row is kept if its stream is one that earlier rows have.
func (r *reader) isCut(row []string, lacksEnd bool, line int) bool {
	switch {
	case isBlank(row):
		return false
	case len(row) != r.needed() || !lacksEnd:
		return len(row) < r.needed()
	case len(row)-1 != r.stream:
		return true
	}
	stream := normal(row[r.stream])
	known := r.spellings[stream] || len(r.spellings) == 0 && stream == "0"
	if !known {
		return true
	}
	for other := range r.spellings {
		if other != stream && strings.HasPrefix(other, stream) {
			r.note("line %d has no line end, so the log may be cut short, and that row's stream may not be %s", line, stream)
			break
		}
	}
	return false
}

func (r *reader) note(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

func (r *reader) add(row []string) (err error) {
	r.budget.Work(rowWork)
	switch {
	case isBlank(row):
		return nil
	case strings.HasPrefix(row[0], "#"):
		return fmt.Errorf("the row begins with %+.40q, so it is commented out or has a spreadsheet's error; %s", row[0], asWritten)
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
	if spelling := normal(row[r.stream]); !r.spellings[spelling] && len(r.spellings) < maxStreams && r.budget.Spend(entryCost+len(spelling)) {
		r.spellings[strings.Clone(spelling)] = true
	}
	if 0 <= r.time && r.time < len(row) {
		c.micros = r.clock.read(row[r.time])
	} else {
		r.clock.broken = true
	}
	if c.action == trace.OOM { // A failed allocation has no pointer.
		return cmp.Or(badStream, badSize)
	}
	c.addr = device.Ptr(pointer)
	return cmp.Or(badPointer, badStream, badSize, r.sum.Add(size))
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

func (r *reader) finish() *snapshot.Snapshot {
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
	if r.cutLine != 0 {
		r.note("the log ends in mid-row, so line %d is left out; RMM does not flush its log, and later calls may be missing too", r.cutLine)
	}
	if r.clock.broken && r.time >= 0 {
		r.note("not every row's time is HH:MM:SS, so the trace has no times")
	}
	snap := &snapshot.Snapshot{Source: snapshot.RMM, Notes: r.notes}
	if len(events) > 0 {
		snap.Traces = []snapshot.Trace{{Events: events}}
	}
	return snap
}

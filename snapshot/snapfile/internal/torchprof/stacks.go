package torchprof

import (
	"bytes"
	"encoding/binary"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/trace"
)

// stackFinder works out the stack of each call to the allocator: it is the
// Python functions and the operators that were running on its thread at its time.
type stackFinder struct {
	budget  *budget.Budget
	threads map[string]*thread
	key     []byte

	frames   []trace.Frame // The first frame is empty, so that 0 means none.
	numberOf map[trace.Frame]uint32
	byName   map[string]uint32 // the frames that an event's name stands for
	byPlace  map[string]uint32 // the frames, without a function, that a CallFrom stands for
	stacks   map[string]*trace.Stack
}

// thread is the functions that one thread ran.
type thread struct {
	runs   []run
	sorted bool
}

// run is one run of a function or an operator.
type run struct {
	interval
	frame  uint32
	caller uint32 // the place that it was called from, or 0
}

func newStackFinder(b *budget.Budget) *stackFinder {
	return &stackFinder{
		budget: b, threads: map[string]*thread{}, stacks: map[string]*trace.Stack{},
		frames: []trace.Frame{{}}, numberOf: map[trace.Frame]uint32{{}: 0}, byName: map[string]uint32{}, byPlace: map[string]uint32{},
	}
}

func (f *stackFinder) threadOf(e *event) *thread {
	f.key = append(f.key[:0], e.pid...)
	f.key = append(f.key, 0)
	f.key = append(f.key, e.tid...)
	t := f.threads[string(f.key)]
	if t == nil {
		f.budget.Spend(2*entryCost + len(f.key))
		t = new(thread)
		f.threads[string(f.key)] = t
	}
	return t
}

func (f *stackFinder) addFrame(e *event) {
	during, ok := e.interval()
	if !ok {
		return
	}
	t := f.threadOf(e)
	r := run{interval: during, frame: f.number(f.byName, e.name, parseName), caller: f.number(f.byPlace, e.callFrom, parsePlace)}
	t.runs = push(f.budget, t.runs, r)
}

const frameSize = int(unsafe.Sizeof(trace.Frame{}))

// number returns the number of the frame that parse makes of text.
func (f *stackFinder) number(known map[string]uint32, text []byte, parse func(string) trace.Frame) uint32 {
	if n, ok := known[string(text)]; ok {
		return n
	}
	f.budget.Spend(2*entryCost + 3*frameSize + 2*len(text))
	f.budget.Work(64 * len(text)) // Regular expressions are slow.
	if f.budget.Err() != nil {
		return 0
	}
	frame := parse(validText(text))
	n, ok := f.numberOf[frame]
	if !ok {
		n = uint32(len(f.frames))
		f.frames = append(f.frames, frame)
		f.numberOf[frame] = n
	}
	known[string(text)] = n
	return n
}

func validText(text []byte) string { return string(bytes.ToValidUTF8(text, []byte("\ufffd"))) }

var pythonFunction = regexp.MustCompile(`^(.+)\((\d{1,9})\): (.+)$`)

// parseName reads "train.py(12): step", which has the line that the function begins on. Any other name
// is an operator's, a module's or a built-in's. A method's ends with its object's address, which says nothing.
func parseName(name string) trace.Frame {
	if m := pythonFunction.FindStringSubmatch(name); m != nil {
		line, _ := strconv.Atoi(m[2]) // It has at most nine digits.
		return trace.Frame{Function: m[3], File: m[1], Line: line}
	}
	if method, _, found := strings.Cut(name, " at 0x"); found && strings.HasPrefix(name, "<") {
		name = method + ">"
	}
	return trace.Frame{Function: name}
}

// parsePlace reads "train.py:14", and returns the empty frame for anything else.
func parsePlace(place string) trace.Frame {
	colon := strings.LastIndexByte(place, ':')
	line, err := strconv.Atoi(place[colon+1:])
	if colon <= 0 || err != nil {
		return trace.Frame{}
	}
	return trace.Frame{File: place[:colon], Line: line}
}

// sweep is a pass through one thread's runs, in order of time.
type sweep struct {
	later []run
	open  []run // outermost first
}

// find gives each of calls its stack. They must be in order of time.
func (f *stackFinder) find(calls []call) {
	sweeps := map[*thread]*sweep{}
	for i := 0; i < len(calls) && f.budget.Err() == nil; i++ {
		c := &calls[i]
		s := sweeps[c.thread]
		if s == nil {
			s = f.newSweep(c.thread)
			sweeps[c.thread] = s
		}
		s.advance(c.nanos)
		c.stack = f.stackOf(s.open)
	}
}

func (f *stackFinder) newSweep(t *thread) *sweep {
	if !t.sorted {
		slices.SortStableFunc(t.runs, func(x, y run) int { return outerFirst(x.interval, y.interval) })
		t.sorted = true
	}
	f.budget.Work(4 * len(t.runs))
	return &sweep{later: t.runs}
}

func (s *sweep) advance(now int64) {
	for ; len(s.later) > 0 && s.later[0].start <= now; s.later = s.later[1:] {
		next := s.later[0]
		for len(s.open) > 0 && s.open[len(s.open)-1].end <= next.start {
			s.open = s.open[:len(s.open)-1]
		}
		s.open = append(s.open, next)
	}
	s.open = slices.DeleteFunc(s.open, func(r run) bool { return r.end < now })
}

// stackOf makes each stack once.
func (f *stackFinder) stackOf(open []run) *trace.Stack {
	f.budget.Work(8 * len(open))
	f.key = f.key[:0]
	for i := range open {
		f.key = binary.LittleEndian.AppendUint32(f.key, open[i].frame)
		f.key = binary.LittleEndian.AppendUint32(f.key, uint32(f.frameAt(open, i).Line))
	}
	stack, known := f.stacks[string(f.key)]
	if known || !f.budget.Spend(2*entryCost+len(f.key)+len(open)*frameSize) {
		return stack
	}
	frames := make([]trace.Frame, len(open))
	for i := range open {
		frames[len(open)-1-i] = f.frameAt(open, i)
	}
	stack = trace.NewStack(frames...)
	f.stacks[string(f.key)] = stack
	return stack
}

// frameAt returns the frame of open[i]. Its line is the one that was running, if the next run says where it was called from.
func (f *stackFinder) frameAt(open []run, i int) trace.Frame {
	frame := f.frames[open[i].frame]
	if i+1 < len(open) && frame.File != "" {
		if caller := &f.frames[open[i+1].caller]; caller.File == frame.File {
			frame.Line = caller.Line
		}
	}
	return frame
}

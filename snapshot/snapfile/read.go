package snapfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pickle"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/internal/format/text"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile/internal/rmmlog"
	"github.com/segalloc/segalloc/snapshot/snapfile/internal/torchprof"
	"github.com/segalloc/segalloc/snapshot/snapfile/internal/vizpage"
	"github.com/segalloc/segalloc/trace"
)

// Why a file is refused. A bad row of an RMM log is none of these, and names its line.
var (
	// ErrUnknownFormat means that the file is empty, or of no format that is read. The message names the format if it is known.
	ErrUnknownFormat = errors.New("neither a PyTorch snapshot or profiler trace nor an RMM log (CSV with Action, Pointer, Size and Stream columns)")
	// ErrNotSnapshot means that a pickle or JSON is sound, but holds something else.
	ErrNotSnapshot = schema.ErrNotSnapshot
	// ErrTruncated means that the file stops short, or claims a false length.
	ErrTruncated = input.ErrTruncated
	// ErrDamaged means that the pickle, JSON or gzip data is malformed. The message gives the byte, or gzip's complaint.
	ErrDamaged = input.ErrDamaged
	// ErrCode means that a pickle names a function or a class.
	ErrCode = pickle.ErrCode
	// ErrLimit means that the file expands, nests or repeats itself beyond any
	// real file, or needs more memory than the process can have.
	ErrLimit = budget.ErrLimit
	// ErrVersion means that the file is of a version after [Version].
	ErrVersion = schema.ErrVersion
)

// Read reads a file of any kind that the package knows, plain or gzipped, which must be all that r holds.
//
// Equal stacks are one *trace.Stack throughout the snapshot.
func Read(r io.Reader) (*snapshot.Snapshot, error) {
	if r == nil {
		return nil, fmt.Errorf("%w: no reader", device.ErrInvalid)
	}
	b := new(budget.Budget)
	in, err := input.Open(r, b)
	if err != nil {
		return nil, err
	}
	if what := foreign(headOf(in)); what != "" {
		return nil, fmt.Errorf("%w: it is %s", ErrUnknownFormat, what)
	}
	if schema.IsOwn(in.Rest()) {
		b.SetOwn()
	}
	if pickle.Starts(in.Rest()) {
		return readTree(in, b, pickle.Decode)
	}
	return readText(text.Decode(in), b)
}

func readText(in *input.Window, b *budget.Budget) (*snapshot.Snapshot, error) {
	header, lacking := rmmlog.FindHeader(in)
	switch head := bytes.TrimLeft(in.Rest(), " \t\r\n"); {
	case header != nil:
		return readLog(in, header, b)
	case len(head) > 0 && (head[0] == '{' || head[0] == '['):
		return readJSON(in, b)
	case len(head) > 0 && head[0] == '<':
		return readPage(in, b)
	case pickle.StartsWithName(in.Rest()):
		return readTree(in, b, pickle.Decode)
	case in.Err() != nil:
		return nil, in.Err()
	case len(head) == 0 && !in.Fill(len(in.Rest())+1):
		return nil, emptyError{}
	case lacking != nil:
		return nil, fmt.Errorf("%w: its header lacks %s", ErrUnknownFormat, strings.Join(lacking, " and "))
	default:
		return nil, named(ErrUnknownFormat, headOf(in))
	}
}

type emptyError struct{}

func (emptyError) Error() string { return "the file is empty" }
func (emptyError) Unwrap() error { return ErrUnknownFormat }

// ReadFile is [Read] on a file. Its errors name the file.
func ReadFile(path string) (*snapshot.Snapshot, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	snap, err := Read(f)
	if err = errors.Join(err, f.Close()); err == nil {
		return snap, nil
	}
	if _, hasPath := errors.AsType[*os.PathError](err); hasPath {
		return nil, err
	}
	return nil, fmt.Errorf("%s: %w", path, err)
}

func readPage(in *input.Window, b *budget.Budget) (*snapshot.Snapshot, error) {
	embedded := vizpage.Find(in)
	if embedded == nil {
		return nil, cmp.Or(in.Err(), named(ErrUnknownFormat, headOf(in)))
	}
	snap, err := readTree(embedded, b, pickle.Decode)
	if err != nil {
		return nil, fmt.Errorf("the snapshot in the page: %w", err)
	}
	snap = torchprof.FromPlot(snap)
	if snap.Source != snapshot.MemoryTimeline && slices.ContainsFunc(snap.Traces, neverFrees) {
		snap.Notes = append(snap.Notes, "the page's trace frees nothing; if it was made with filter_freed=True, it lacks the freed blocks, and the true peak is higher")
	}
	return snap, nil
}

// neverFrees reports whether t allocates, and completes no free.
func neverFrees(t snapshot.Trace) bool {
	has := func(action trace.Action) bool {
		return slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == action })
	}
	return has(trace.Alloc) && !has(trace.FreeCompleted)
}

func readJSON(in *input.Window, b *budget.Budget) (*snapshot.Snapshot, error) {
	var snap *snapshot.Snapshot
	var err error
	switch torchprof.KindOf(in) {
	case torchprof.Trace:
		snap, err = torchprof.ReadTrace(in, b)
	case torchprof.RawTimeline:
		snap, err = torchprof.ReadTimeline(in, b)
	case torchprof.SummedTimeline:
		err = fmt.Errorf("%w: it is a memory timeline of sums by category, which has no blocks%s", ErrNotSnapshot, exportRaw)
	default:
		return readTree(in, b, pyjson.Decode)
	}
	if err != nil {
		return nil, err
	}
	if err := schema.Check(snap); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSnapshot, err)
	}
	return snap, nil
}

func readTree(in *input.Window, b *budget.Budget, decode func(*input.Window, *tree.Doc) (tree.Value, error)) (*snapshot.Snapshot, error) {
	doc := schema.NewDoc(b)
	head := bytes.Clone(headOf(in))
	root, err := decode(in, doc)
	if err != nil {
		return nil, named(err, head)
	}
	snap, err := schema.Read(doc, root)
	return snap, named(err, head)
}

func readLog(in *input.Window, header *rmmlog.Header, b *budget.Budget) (*snapshot.Snapshot, error) {
	snap, err := rmmlog.Read(in, header, b)
	if err != nil {
		return nil, err
	}
	if err := schema.Check(snap); err != nil {
		return nil, err
	}
	return snap, nil
}

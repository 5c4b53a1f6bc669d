// Package snapfile reads the memory snapshots that PyTorch 2.0 and later write with
// torch.cuda.memory._dump_snapshot, plain or gzipped.
//
// It reads data only: nothing in a file is ever executed. It keeps segments,
// blocks and events, and passes over stacks and keys that it does not know.
package snapfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/gunzip"
	"github.com/segalloc/segalloc/internal/unpickle"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// ErrNotSnapshot means that a pickle is sound, but holds something else.
var ErrNotSnapshot = errors.New("not a PyTorch memory snapshot")

// Read reads a snapshot, which must be all that r holds.
func Read(r io.Reader) (*snapshot.Snapshot, error) {
	in, err := gunzip.Open(r)
	if err != nil {
		return nil, err
	}
	doc, err := unpickle.Decode(in)
	if err != nil {
		return nil, err
	}
	w := newWalker(doc)
	snap := w.snapshot(doc.Root)
	if w.err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSnapshot, w.err)
	}
	return snap, nil
}

func (w *walker) snapshot(root unpickle.Value) *snapshot.Snapshot {
	snap := new(snapshot.Snapshot)
	var segments []unpickle.Value
	if root.Kind == unpickle.List { // torch.cuda.memory_snapshot() gives the segments alone
		segments = w.items(root)
	} else {
		top := w.record("its top level", root)
		if !top.has("segments") && !top.has("device_traces") {
			w.fail(errors.New(`it has neither "segments" nor "device_traces"`))
		}
		segments = top.list("segments")
		for ordinal, events := range top.list("device_traces") {
			if t := w.trace(ordinal, events); len(t.Events) > 0 {
				snap.Traces = append(snap.Traces, t)
			}
		}
		if top.has("allocator_settings") {
			snap.Settings = w.record("allocator_settings", top.get("allocator_settings")).text("PYTORCH_CUDA_ALLOC_CONF")
		}
	}
	for _, v := range segments {
		snap.Segments = append(snap.Segments, w.segment(v))
	}
	slices.SortStableFunc(snap.Segments, func(x, y snapshot.Segment) int {
		return cmp.Or(cmp.Compare(x.Device, y.Device), cmp.Compare(x.Addr, y.Addr))
	})
	return snap
}

func (w *walker) segment(v unpickle.Value) snapshot.Segment {
	r := w.record("a segment", v)
	r.require("address", "total_size")
	seg := snapshot.Segment{
		Device: int(r.bits("device")), Addr: device.Ptr(r.bits("address")), Size: r.size("total_size"),
		Stream: device.StreamID(r.bits("stream")), Small: r.text("segment_type") == "small",
		Expandable: r.get("is_expandable").Bits() != 0, Stack: w.stack(r),
	}
	if id := r.list("segment_pool_id"); len(id) == 2 {
		seg.PoolID = trace.PoolID{id[0].Bits(), id[1].Bits()}
	}
	next := seg.Addr // blocks tile the segment, and before 2.1 had no address of their own
	for _, v := range r.list("blocks") {
		b := w.block(v, next)
		seg.Blocks = append(seg.Blocks, b)
		next = next.Add(b.Size)
	}
	return seg
}

func (w *walker) block(v unpickle.Value, addr device.Ptr) snapshot.Block {
	r := w.record("a block", v)
	r.require("size", "state")
	b := snapshot.Block{Addr: addr, Size: r.size("size")}
	switch state := r.text("state"); state {
	case snapshot.Inactive.String():
		return b
	case snapshot.Allocated.String():
		b.State = snapshot.Allocated
	case snapshot.PendingFree.String(), "active_awaiting_free":
		b.State = snapshot.PendingFree
	default:
		w.fail(fmt.Errorf("a block has the unknown state %.40q", state))
	}
	b.Requested, b.Stack = r.size("requested_size"), w.stack(r)
	if history := r.list("history"); len(history) > 0 {
		b.Stack = w.stack(w.record("a block's history", history[0]))
	}
	if history := r.list("history"); b.Requested == 0 && len(history) > 0 {
		b.Requested = w.record("a block's history", history[0]).size("real_size")
	}
	b.Requested = cmp.Or(b.Requested, b.Size)
	return b
}

func (w *walker) trace(ordinal int, v unpickle.Value) snapshot.Trace {
	if v.Kind != unpickle.List {
		w.fail(fmt.Errorf("the trace of device %d is not a list", ordinal))
	}
	entries := w.items(v)
	t := snapshot.Trace{Device: ordinal, Events: make([]trace.Event, len(entries))}
	for i, v := range entries {
		r := w.record("an event", v)
		r.require("action")
		action := trace.ActionNamed(r.text("action"))
		switch action {
		case trace.Unknown, trace.Annotate, trace.Snapshot, trace.OOM:
		default:
			r.require("addr", "size")
		}
		t.Events[i] = trace.Event{
			Seq: uint64(i + 1), Action: action, Device: ordinal, Stream: device.StreamID(r.bits("stream")),
			Addr: device.Ptr(r.bits("addr")), Size: r.size("size"), DeviceFree: r.size("device_free"),
			UnixMicro: int64(r.bits("time_us")), Stack: w.stack(r),
		}
	}
	return t
}

func (w *walker) stack(r record) *trace.Stack {
	var frames []trace.Frame
	for _, v := range r.list("frames") {
		f := w.record("a frame", v)
		frames = append(frames, trace.Frame{Function: f.text("name"), File: f.text("filename"), Line: int(f.bits("line"))})
	}
	key := fmt.Sprint(frames)
	if w.stacks[key] == nil {
		w.stacks[key] = trace.NewStack(frames...)
	}
	return w.stacks[key]
}

// ReadFile is Read on a file. Its errors name the file.
func ReadFile(path string) (*snapshot.Snapshot, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	snap, err := Read(f)
	if err = errors.Join(err, f.Close()); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return snap, nil
}

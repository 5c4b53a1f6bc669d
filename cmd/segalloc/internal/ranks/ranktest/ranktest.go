// Package ranktest makes the snapshots of a training job, for tests.
package ranktest

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
	"github.com/segalloc/segalloc/trace"
)

// Steps is the number of steps that a [Rank] runs.
const Steps = 6

// Rank is a training loop on one device. Sizes must be multiples of 512 bytes, and a size of 0 makes no block.
type Rank struct {
	Device int
	// Weights is live throughout, from the function "init".
	Weights device.Size
	// Activations and Logits are live together in each step, from "forward" and "loss".
	Activations, Logits device.Size
	// Leak is what each step leaves behind before its peak, from "remember".
	Leak device.Size
	// Failed is the size of a request that fails after the last step.
	Failed device.Size
	// OnDevice0 is a block that the rank puts on device 0, from "barrier".
	OnDevice0 device.Size
	// Checkout is the folder of the program, and Shift moves all its lines down.
	Checkout string
	Shift    int

	NoTrace, NoStacks bool
}

// Snapshot returns the rank's state after its last step. Each block has a segment of its own.
func (r Rank) Snapshot() *snapshot.Snapshot {
	b := builder{Rank: r, events: map[int][]trace.Event{}, stacks: map[string]*trace.Stack{}}
	b.allocate(0, b.segment(0, r.OnDevice0), "barrier")
	b.allocate(r.Device, b.segment(r.Device, r.Weights), "init")
	activations := b.segment(r.Device, r.Activations)
	logits := b.segment(r.Device, r.Logits)
	for range Steps {
		b.allocate(r.Device, b.segment(r.Device, r.Leak), "remember")
		b.allocate(r.Device, activations, "forward")
		b.allocate(r.Device, logits, "loss")
		b.free(logits)
		b.free(activations)
	}
	if r.Failed > 0 {
		b.record(r.Device, trace.Event{Action: trace.OOM, Size: r.Failed})
	}
	snap := &snapshot.Snapshot{}
	for _, s := range b.segments {
		snap.Segments = append(snap.Segments, *s)
	}
	slices.SortStableFunc(snap.Segments, func(x, y snapshot.Segment) int { return cmp.Compare(x.Device, y.Device) })
	for ordinal := range r.Device + 1 {
		if len(b.events[ordinal]) > 0 && !r.NoTrace {
			snap.Traces = append(snap.Traces, snapshot.Trace{Device: ordinal, Events: b.events[ordinal]})
		}
	}
	return snap
}

type builder struct {
	Rank
	mapped   device.Size
	segments []*snapshot.Segment
	events   map[int][]trace.Event
	stacks   map[string]*trace.Stack
}

func (b *builder) record(ordinal int, e trace.Event) {
	b.events[ordinal] = append(b.events[ordinal], e)
}

func (b *builder) segment(ordinal int, size device.Size) *snapshot.Segment {
	if size == 0 {
		return nil
	}
	addr := device.Ptr(device.TiB + b.mapped)
	b.mapped += size
	s := &snapshot.Segment{Device: ordinal, Addr: addr, Size: size, Blocks: []snapshot.Block{{Addr: addr, Size: size}}}
	b.segments = append(b.segments, s)
	b.record(ordinal, trace.Event{Action: trace.SegmentAlloc, Addr: addr, Size: size})
	return s
}

func (b *builder) allocate(ordinal int, s *snapshot.Segment, function string) {
	if s == nil {
		return
	}
	if b.stacks[function] == nil && !b.NoStacks {
		b.stacks[function] = trace.NewStack(trace.Frame{Function: function, File: filepath.Join(b.Checkout, "train.py"), Line: len(function) + b.Shift})
	}
	stack := b.stacks[function]
	s.Blocks[0] = snapshot.Block{Addr: s.Addr, Size: s.Size, Requested: s.Size, State: snapshot.Allocated, Stack: stack}
	b.record(ordinal, trace.Event{Action: trace.Alloc, Addr: s.Addr, Size: s.Size, Stack: stack})
}

func (b *builder) free(s *snapshot.Segment) {
	if s == nil {
		return
	}
	s.Blocks[0] = snapshot.Block{Addr: s.Addr, Size: s.Size}
	b.record(s.Device, trace.Event{Action: trace.FreeRequested, Addr: s.Addr, Size: s.Size})
	b.record(s.Device, trace.Event{Action: trace.FreeCompleted, Addr: s.Addr, Size: s.Size})
}

// Write saves the rank's snapshot under a folder, and returns its path.
func (r Rank) Write(t testing.TB, folder, name string) string {
	path := filepath.Join(folder, name)
	require.NoError(t, snapfile.WriteFile(path, r.Snapshot()))
	return path
}

// WriteText saves any other file under a folder, and returns its path.
func WriteText(t testing.TB, folder, name, text string) string {
	path := filepath.Join(folder, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// Source reads files and folders from the disk.
func Source(args ...string) rankfiles.Source {
	return rankfiles.Source{Args: args, Open: snapfile.ReadFile}
}

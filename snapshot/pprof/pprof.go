// Package pprof writes a snapshot as a heap profile, for go tool pprof and whatever else reads that format.
//
// The profile has six sample types. inuse_space, the default, and inuse_objects are the blocks
// that were allocated when the snapshot was taken; peak_space and peak_objects, those at each
// device's own peak; alloc_space and alloc_objects, all that the trace allocated. Without a trace
// the peak is the last state. Samples have the labels device, stream, pool and, if the block has one, label.
package pprof

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/google/pprof/profile"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Write writes snap to w as a gzipped profile. Stacks leave out the C++ that every allocation goes
// through. A block that has no stack gets one of its label or its size, under "(no stack)".
func Write(w io.Writer, snap *snapshot.Snapshot) error {
	if w == nil || snap == nil {
		return fmt.Errorf("%w: the writer or the snapshot is nil", device.ErrInvalid)
	}
	b := newBuilder()
	for _, ordinal := range timeline.Devices(snap) {
		b.addDevice(timeline.New(snap, ordinal))
	}
	return b.profile.Write(w)
}

// builder makes each function, location and sample once.
type builder struct {
	profile   *profile.Profile
	functions map[[2]string]*profile.Function
	locations map[trace.Frame]*profile.Location
	stacks    map[*trace.Stack][]*profile.Location
	samples   map[sampleKey]*profile.Sample
}

type sampleKey struct {
	stack  *trace.Stack
	size   device.Size // only of a block that has neither stack nor label
	device int
	stream device.StreamID
	pool   timeline.Pool
	label  string
}

func newBuilder() *builder {
	p := &profile.Profile{
		DefaultSampleType: "inuse_space", PeriodType: &profile.ValueType{Type: "space", Unit: "bytes"}, Period: 1,
		// This tells pprof that there is no binary to look names up in.
		Mapping: []*profile.Mapping{{ID: 1, HasFunctions: true, HasFilenames: true, HasLineNumbers: true}},
	}
	for _, kind := range []string{"alloc", "peak", "inuse"} {
		p.SampleType = append(p.SampleType, &profile.ValueType{Type: kind + "_objects", Unit: "count"}, &profile.ValueType{Type: kind + "_space", Unit: "bytes"})
	}
	return &builder{p, map[[2]string]*profile.Function{}, map[trace.Frame]*profile.Location{}, map[*trace.Stack][]*profile.Location{}, map[sampleKey]*profile.Sample{}}
}

func (b *builder) addDevice(t *timeline.Timeline) {
	peak := t.Now()
	if t.HasTrace() {
		peak = t.Peak
	}
	for i := range t.Blocks {
		block := &t.Blocks[i]
		counts := [...]bool{ // in the order of the sample types
			block.From > 0 && block.From < t.Now(), block.State(peak) == snapshot.Allocated, block.State(t.Now()) == snapshot.Allocated,
		}
		if !slices.Contains(counts[:], true) {
			continue
		}
		key := sampleKey{stack: block.Stack, device: t.Device, stream: block.Stream, pool: block.Pool, label: block.Label}
		if block.Stack == nil && block.Label == "" {
			key.size = block.Size
		}
		values := b.sample(key).Value
		for kind, counted := range counts {
			if counted {
				values[2*kind]++
				values[2*kind+1] += int64(block.Size)
			}
		}
	}
	b.profile.TimeNanos = max(b.profile.TimeNanos, 1000*t.UnixMicro(t.Now()))
	for _, note := range t.Notes {
		b.profile.Comments = append(b.profile.Comments, fmt.Sprintf("device %d: %s", t.Device, note))
	}
}

func (b *builder) sample(key sampleKey) *profile.Sample {
	if s := b.samples[key]; s != nil {
		return s
	}
	s := &profile.Sample{
		Location: b.stack(key), Value: make([]int64, len(b.profile.SampleType)),
		Label: map[string][]string{"device": {strconv.Itoa(key.device)}, "stream": {fmt.Sprintf("%#x", key.stream)}, "pool": {textfmt.Printable(textfmt.Pool(key.pool.Name, key.pool.ID))}},
	}
	if key.label != "" {
		s.Label["label"] = []string{textfmt.Printable(key.label)}
	}
	b.samples[key], b.profile.Sample = s, append(b.profile.Sample, s)
	return s
}

func (b *builder) stack(key sampleKey) []*profile.Location {
	if key.stack == nil {
		name := cmp.Or(site.Name(nil, key.label), "blocks of "+key.size.String())
		return []*profile.Location{b.location(trace.Frame{Function: name}), b.location(trace.Frame{Function: "(no stack)"})}
	}
	if b.stacks[key.stack] == nil {
		for _, f := range site.Telling(key.stack) {
			b.stacks[key.stack] = append(b.stacks[key.stack], b.location(trace.Frame{Function: site.Qualified(f), File: f.File, Line: f.Line}))
		}
	}
	return b.stacks[key.stack]
}

func (b *builder) location(f trace.Frame) *profile.Location {
	if l := b.locations[f]; l != nil {
		return l
	}
	p, name := b.profile, [2]string{f.Function, f.File}
	if b.functions[name] == nil {
		// With a SystemName, pprof would take "<module>" for a C++ template and cut it out. It prints names as they are.
		b.functions[name] = &profile.Function{ID: uint64(len(p.Function) + 1), Name: textfmt.Printable(f.Function), Filename: textfmt.Printable(f.File)}
		p.Function = append(p.Function, b.functions[name])
	}
	l := &profile.Location{ID: uint64(len(p.Location) + 1), Mapping: p.Mapping[0], Line: []profile.Line{{Function: b.functions[name], Line: int64(f.Line)}}}
	b.locations[f], p.Location = l, append(p.Location, l)
	return l
}

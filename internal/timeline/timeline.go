// Package timeline works out, from a snapshot's last state and its trace, when
// each block and segment of one device came and went.
//
// Real traces begin mid-run, stop before the snapshot is taken, skip actions and
// have gaps. A timeline is made of any of them, and its notes say what was patched.
package timeline

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Moment m is the state after the first m events, so event i takes effect at moment i+1.
// One more moment, [Timeline.Now], is the snapshot itself.
type Moment int32

// Timeline is one device's history. It shares memory with its snapshot.
type Timeline struct {
	Source  snapshot.Source
	Device  int
	Events  []trace.Event
	Dropped uint64
	// Blocks and Spans are in the order of their From.
	Blocks []Block
	Spans  []Span
	// Registrations is complete from the moment RegistrationsFrom on, which is Now+1 if the trace has not recorded them.
	Registrations     []Registration
	RegistrationsFrom Moment
	// The bytes at each moment, from 0 to Now. Active is Allocated and the pending frees.
	// Reserved is all zero if the file has neither segments nor totals.
	Allocated, Active, Reserved []device.Size
	// Peak is the first moment with the most allocated bytes.
	Peak Moment
	// Counts is the number of events of each action.
	Counts [math.MaxUint8 + 1]int
	// Failures lists the indices of the oom events. Event i saw the state of moment i.
	Failures []int
	// Gaps counts the allocations and frees whose counterparts the trace lacks, as when recording was paused.
	Gaps int
	// Notes says where the recording is incomplete, in clauses without a full stop.
	Notes []string

	final       []snapshot.Segment
	annotations []snapshot.Annotation // of all devices
	remaps      []int                 // the indices of the events that map or unmap
	// A trace recorded with skip_actions may lack either kind of free.
	requests, completions bool
	// freeStacks says that frees have stacks of their own. With context="alloc", PyTorch gives them their block's.
	freeStacks bool
}

// Block is the life of one allocation. It is allocated from From up to but not including
// Freed, and a pending free from then up to Until. Those that outlast the snapshot have Now+1.
type Block struct {
	Addr device.Ptr
	// Size is exact for a block that the snapshot holds. A trace has only the
	// request, so for the others it is that, rounded up to 512 bytes.
	Size, Requested    device.Size
	Stream             device.StreamID
	Pool               Pool
	Label              string
	Stack              *trace.Stack
	From, Freed, Until Moment
}

// State returns what b is at a moment.
func (b *Block) State(m Moment) snapshot.State {
	switch {
	case m < b.From || m >= b.Until:
		return snapshot.Inactive
	case m < b.Freed:
		return snapshot.Allocated
	}
	return snapshot.PendingFree
}

// Span is a range that was mapped from From up to but not including Until: a segment, or some
// pages of an expandable one. It has no Blocks. Its ID, pool and registrations are the
// snapshot's; of a span that was gone by then, only what its events say is known.
type Span struct {
	snapshot.Segment
	From, Until Moment
	// Mapped is when its memory was mapped. That is before From if the span is what a partial unmap left of another.
	Mapped Moment
}

// Now returns the last moment.
func (t *Timeline) Now() Moment { return Moment(len(t.Events) + 1) }

func (t *Timeline) never() Moment { return t.Now() + 1 }

// UnixMicro returns the time of the event before m, or else the nearest. It is 0 if the trace has no times.
func (t *Timeline) UnixMicro(m Moment) int64 {
	if len(t.Events) == 0 {
		return 0
	}
	return t.Events[min(max(int(m), 1), len(t.Events))-1].UnixMicro
}

// Devices returns the ordinals of the devices of which snap has anything, in order.
func Devices(snap *snapshot.Snapshot) []int {
	var all []int
	for _, d := range snap.Devices {
		all = append(all, d.Ordinal)
	}
	for i := range snap.Segments {
		all = append(all, snap.Segments[i].Device)
	}
	for _, t := range snap.Traces {
		if len(t.Events)+len(t.Initial) > 0 {
			all = append(all, t.Device)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// Choose returns the device that is asked for. If none is, it returns the one that most wants looking at:
// the one that failed, or else that with the most events, or else with the most memory. With no devices it is 0.
func Choose(snap *snapshot.Snapshot, asked *int) int {
	if asked != nil {
		return *asked
	}
	type weight struct {
		failed, events int
		reserved       device.Size
	}
	devices := Devices(snap)
	if len(devices) <= 1 {
		return append(devices, 0)[0]
	}
	weights := map[int]weight{}
	for _, t := range snap.Traces {
		w := weight{events: len(t.Events)}
		if slices.ContainsFunc(t.Events, func(e trace.Event) bool { return e.Action == trace.OOM }) {
			w.failed = 1
		}
		weights[t.Device] = w
	}
	for i := range snap.Segments {
		w := weights[snap.Segments[i].Device]
		w.reserved += snap.Segments[i].Size
		weights[snap.Segments[i].Device] = w
	}
	return slices.MaxFunc(devices, func(a, b int) int {
		x, y := weights[a], weights[b]
		return cmp.Or(cmp.Compare(x.failed, y.failed), cmp.Compare(x.events, y.events), cmp.Compare(x.reserved, y.reserved))
	})
}

// New returns the timeline of one device, which is empty if snap has nothing of it.
func New(snap *snapshot.Snapshot, ordinal int) *Timeline {
	t := &Timeline{Source: snap.Source, Device: ordinal, Notes: slices.Clone(snap.Notes), annotations: snap.Annotations}
	var recorded snapshot.Trace
	for _, each := range snap.Traces {
		if each.Device == ordinal {
			recorded = each
		}
	}
	t.Events, t.Dropped = recorded.Events, recorded.Dropped
	for i := range snap.Segments {
		if snap.Segments[i].Device == ordinal {
			t.final = append(t.final, snap.Segments[i])
		}
	}
	if t.Dropped > 0 {
		t.note("the %d events before the trace were dropped", t.Dropped)
	}
	t.index()
	t.followBlocks(recorded.Initial)
	t.followSegments()
	t.followRegistrations(&recorded)
	t.findPools()
	t.sum()
	t.followTotals(recorded.Totals)
	t.Peak = Moment(slices.Index(t.Allocated, slices.Max(t.Allocated)))
	return t
}

// index counts the events and lists the rare ones, so that the later steps need not search for them.
func (t *Timeline) index() {
	for i := range t.Events {
		e := &t.Events[i]
		t.Counts[e.Action]++
		if e.Action == trace.OOM {
			t.Failures = append(t.Failures, i)
		} else if Maps(e) || Unmaps(e) {
			t.remaps = append(t.remaps, i)
		}
	}
}

// AttemptBefore returns the moment at which the allocator began on the request that failed at m:
// before it waited for frees and gave segments back, and before segalloc mapped pages for a part of it.
func (t *Timeline) AttemptBefore(m Moment) Moment {
	for ; m > 0 && int(m) <= len(t.Events); m-- {
		e := &t.Events[m-1]
		partial := t.Source == snapshot.Segalloc && e.Action == trace.SegmentMap
		if !t.waited(int(m)-1) && !Unmaps(e) && !partial {
			break
		}
	}
	return m
}

// waited reports whether event i completes a free that had to wait. One that did not follows its request at once.
func (t *Timeline) waited(i int) bool {
	const atOnce = 1000 // microseconds
	e := &t.Events[i]
	if e.Action != trace.FreeCompleted || !t.requests {
		return false
	}
	if i == 0 {
		return true
	}
	before := &t.Events[i-1]
	return before.Action != trace.FreeRequested || before.Addr != e.Addr || e.UnixMicro-before.UnixMicro > atOnce
}

// HasTrace reports whether any allocation or free was recorded.
func (t *Timeline) HasTrace() bool {
	return t.Counts[trace.Alloc]+t.Counts[trace.FreeRequested]+t.Counts[trace.FreeCompleted] > 0
}

// HasPages reports whether any memory was in pages: segalloc's, or those of PyTorch's expandable segments.
func (t *Timeline) HasPages() bool {
	return slices.ContainsFunc(t.Spans, func(s Span) bool { return s.Expandable })
}

// HasStacks reports whether any block has a stack.
func (t *Timeline) HasStacks() bool {
	return slices.ContainsFunc(t.Blocks, func(b Block) bool { return b.Stack != nil })
}

func (t *Timeline) note(format string, args ...any) {
	t.Notes = append(t.Notes, fmt.Sprintf(format, args...))
}

func (t *Timeline) sum() {
	steps := func() []device.Size { return make([]device.Size, t.never()+1) }
	allocated, active, reserved := steps(), steps(), steps()
	during := func(series []device.Size, from, until Moment, size device.Size) {
		series[from] += size
		series[until] -= size
	}
	for i := range t.Blocks {
		b := &t.Blocks[i]
		during(allocated, b.From, b.Freed, b.Size)
		during(active, b.From, b.Until, b.Size)
	}
	for i := range t.Spans {
		during(reserved, t.Spans[i].From, t.Spans[i].Until, t.Spans[i].Size)
	}
	running := func(series []device.Size) []device.Size {
		for m := 1; m < len(series); m++ {
			series[m] += series[m-1]
		}
		return series[:t.never()]
	}
	t.Allocated, t.Active, t.Reserved = running(allocated), running(active), running(reserved)
}

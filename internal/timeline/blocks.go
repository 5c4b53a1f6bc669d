package timeline

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// alignment is the least that either allocator rounds a request to.
const alignment = 512

// gone marks an address whose block the trace has freed.
const gone = -1

// blockFollower pairs allocations with their frees.
type blockFollower struct {
	*Timeline
	at map[device.Ptr]int // the index of the block at each address that the trace names, or gone
}

func (t *Timeline) followBlocks(initial []snapshot.Block) {
	f := blockFollower{Timeline: t, at: map[device.Ptr]int{}}
	t.requests, t.completions = t.Counts[trace.FreeRequested] > 0, t.Counts[trace.FreeCompleted] > 0
	// Frees that are all still pending look like a trace without completions, but the snapshot has them.
	f.completions = f.completions || slices.ContainsFunc(t.final, func(s snapshot.Segment) bool { return s.Bytes(snapshot.PendingFree) > 0 })
	t.Blocks = make([]Block, 0, t.Counts[trace.Alloc]*9/8) // and some that were there before
	for _, b := range initial {
		block := f.begin(&trace.Event{Addr: b.Addr, Size: b.Size}, 0)
		block.Label = b.Label
		block.Stack = b.Stack
	}
	for i := range t.Events {
		if e := &t.Events[i]; e.Addr != 0 {
			f.follow(e, Moment(i+1))
		}
	}
	if f.Gaps > 0 {
		t.note("the trace has gaps: %s without a counterpart", textfmt.Count(f.Gaps, "event"))
	}
	if len(t.final) > 0 {
		f.reconcile()
	} else if slices.ContainsFunc(t.Blocks, func(b Block) bool { return b.Until > t.Now() }) {
		t.note("the file has no segments, so its last state is the end of the trace")
	}
	slices.SortStableFunc(t.Blocks, func(x, y Block) int { return cmp.Compare(x.From, y.From) })
}

func (f *blockFollower) follow(e *trace.Event, m Moment) {
	switch e.Action {
	case trace.Alloc:
		if i, ok := f.at[e.Addr]; ok && i != gone {
			if f.Blocks[i].Freed > m {
				f.Gaps++
			}
			f.end(i, m)
		}
		f.begin(e, m).Stack = e.Stack
	case trace.FreeRequested, trace.FreeCompleted:
		i, ok := f.at[e.Addr]
		if !ok { // it was allocated before the trace began; this event's stack is the free's
			if b := f.begin(e, 0); e.Action == trace.FreeCompleted && f.requests {
				b.Freed = 0
			}
			i = len(f.Blocks) - 1
		}
		if i != gone && f.Blocks[i].From > 0 && e.Stack != nil && e.Stack != f.Blocks[i].Stack {
			f.freeStacks = true
		}
		switch {
		case i == gone:
			if e.Action == trace.FreeRequested || !f.requests { // count a free once
				f.Gaps++
			}
		case e.Action == trace.FreeCompleted || !f.completions:
			f.Blocks[i].Label = cmp.Or(f.Blocks[i].Label, blockLabel(e))
			f.end(i, m)
		default:
			f.Blocks[i].Freed = min(f.Blocks[i].Freed, m)
		}
	default:
	}
}

// blockLabel returns an event's label, if it is its block's. Our frees name a pool, and have the label
// that the block was given after it was allocated; PyTorch's have what was current at the free.
func blockLabel(e *trace.Event) string {
	if e.Action != trace.Alloc && e.Pool == "" {
		return ""
	}
	return e.Label
}

func (f *blockFollower) begin(e *trace.Event, m Moment) *Block {
	b := Block{
		Addr: e.Addr, Size: max(e.Size.RoundUp(alignment), e.Size), Requested: e.Size, Stream: e.Stream, Pool: PoolOfEvent(e),
		From: m, Freed: f.never(), Until: f.never(),
	}
	if f.Source == snapshot.Profiler || f.Source == snapshot.MemoryTimeline { // The profiler records the block's own size.
		b.Size = e.Size
	}
	if m > 0 {
		b.Label = e.Label
	}
	f.at[e.Addr] = len(f.Blocks)
	f.Blocks = append(f.Blocks, b)
	return &f.Blocks[len(f.Blocks)-1]
}

func (f *blockFollower) end(i int, m Moment) {
	b := &f.Blocks[i]
	b.Freed = min(b.Freed, m)
	b.Until = m
	f.at[b.Addr] = gone
}

// reconcile joins the end of the trace to the snapshot.
func (f *blockFollower) reconcile() {
	now, traced := f.Now(), len(f.Blocks)
	kept := map[int]bool{}
	var used footprint
	late, unseen := 0, 0
	// A pending block may have no free in the trace. If the trace records the requests to free, the block was freed
	// before the trace began. Otherwise it is taken to have been freed just after the trace's last allocation.
	shown, lastAlloc := f.requests || f.Counts[trace.FreeCompleted] == 0, Moment(0)
	for i := range f.Blocks {
		lastAlloc = max(lastAlloc, f.Blocks[i].From)
	}
	for _, seg := range f.final {
		for _, have := range seg.Blocks {
			if have.State == snapshot.Inactive {
				continue
			}
			i, ok := f.at[have.Addr]
			if !ok || i == gone || kept[i] || !f.Blocks[i].is(have) {
				if used == nil {
					used = footprintOf(f.Blocks[:traced])
				}
				b := Block{Addr: have.Addr, Requested: have.Requested, Stream: seg.Stream, Pool: PoolOf(&seg), Freed: f.never(), Until: f.never()}
				if used.touches(have.Addr, have.Size) { // so it cannot have been there all along
					b.From = now
					late++
				}
				if have.State == snapshot.PendingFree && shown {
					b.Freed = b.From
				}
				i = len(f.Blocks)
				f.Blocks = append(f.Blocks, b)
			}
			b := &f.Blocks[i]
			b.Size, b.Label, b.Stack = have.Size, cmp.Or(have.Label, b.Label), cmp.Or(have.Stack, b.Stack)
			kept[i] = true
			if have.State == snapshot.PendingFree && b.Freed > now {
				b.Freed = now
				if !f.requests {
					b.Freed = max(lastAlloc+1, b.From)
					unseen++
				}
			}
		}
	}
	for i := range f.Blocks[:traced] {
		if f.Blocks[i].Until > now && !kept[i] {
			f.end(i, now)
			late++
		}
	}
	if unseen > 0 {
		f.note("the trace has no free_requested events, so the peak may count %s that had been freed", textfmt.Count(unseen, "pending block"))
	}
	if late > 0 {
		f.note("the trace stops before the snapshot: %s came or went in between", textfmt.Count(late, "block"))
	}
}

// is reports whether b, which is at the same address, can be the block that the snapshot has.
func (b *Block) is(have snapshot.Block) bool {
	freed := b.Freed < b.Until
	return (b.Requested == have.Requested || b.Requested == have.Size || have.Requested == have.Size && b.Requested < have.Size) &&
		(!freed || have.State == snapshot.PendingFree)
}

// footprint is the addresses that some blocks have covered, as ranges in order that do not touch.
type footprint [][2]device.Ptr

func footprintOf(blocks []Block) footprint {
	ends := map[device.Ptr]device.Ptr{}
	for i := range blocks {
		ends[blocks[i].Addr] = max(ends[blocks[i].Addr], blocks[i].Addr.Add(blocks[i].Size))
	}
	ranges := make(footprint, 0, len(ends))
	for start, end := range ends {
		ranges = append(ranges, [2]device.Ptr{start, end})
	}
	slices.SortFunc(ranges, func(x, y [2]device.Ptr) int { return cmp.Compare(x[0], y[0]) })
	merged := ranges[:0]
	for _, r := range ranges {
		if last := len(merged) - 1; last >= 0 && r[0] <= merged[last][1] {
			merged[last][1] = max(merged[last][1], r[1])
		} else {
			merged = append(merged, r)
		}
	}
	return merged
}

func (f footprint) touches(p device.Ptr, n device.Size) bool {
	i, _ := slices.BinarySearchFunc(f, p, func(r [2]device.Ptr, p device.Ptr) int { return cmp.Compare(r[1]-1, p) })
	return i < len(f) && f[i][0] < p.Add(n)
}

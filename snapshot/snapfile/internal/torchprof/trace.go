package torchprof

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/input"
	"github.com/segalloc/segalloc/internal/format/pyjson"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

var errNoMemory = fmt.Errorf("%w: it is a profiler's trace without [memory] events; to record them, pass profile_memory=True "+
	"to torch.profiler.profile, and keep ProfilerActivity.CPU among its activities", schema.ErrNotSnapshot)

// profile is what is kept of a Chrome trace while it streams by.
type profile struct {
	budget      *budget.Budget
	baseNanos   int64 // what the times count from
	properties  map[int64]snapshot.Device
	calls       map[deviceID]*deviceCalls
	sum         schema.Sum
	stacks      *stackFinder
	annotations []annotation
}

type deviceCalls struct {
	process string
	list    []call
}

// ReadTrace reads what export_chrome_trace writes: an object with traceEvents, or that list alone.
func ReadTrace(in *input.Window, b *budget.Budget) (*snapshot.Snapshot, error) {
	p := &profile{budget: b, properties: map[int64]snapshot.Device{}, calls: map[deviceID]*deviceCalls{}, stacks: newStackFinder(b)}
	c := pyjson.NewCursor(in, b)
	if c.Peek() == '[' {
		p.readEvents(c)
	} else {
		p.readObject(c)
	}
	if err := c.Close(); err != nil {
		return nil, err
	}
	if len(p.calls) == 0 {
		return nil, errNoMemory
	}
	snap := p.snapshot()
	if err := b.Err(); err != nil {
		return nil, err
	}
	return snap, nil
}

func (p *profile) readObject(c *pyjson.Cursor) {
	for name := range c.Members() {
		switch string(name) {
		case "traceEvents":
			p.readEvents(c)
		case "deviceProperties":
			for range c.Items() {
				p.readProperties(c)
			}
		case "baseTimeNanoseconds":
			if n, ok := parseInteger(c.Scalar()); ok && 0 < n && n/1000 <= maxMicros {
				p.baseNanos = n
			}
		default:
			c.Skip()
		}
	}
}

// readProperties passes over what it does not understand, since no figure depends on a device's description.
func (p *profile) readProperties(c *pyjson.Cursor) {
	var d snapshot.Device
	var id int64
	for name := range c.Members() {
		switch string(name) {
		case "id":
			id, _ = parseInteger(c.Scalar())
		case "name":
			d.Name = validText(c.Scalar())
		case "totalGlobalMem":
			capacity, _ := parseInteger(c.Scalar())
			d.Capacity = device.Size(max(capacity, 0))
		default:
			c.Skip()
		}
	}
	p.budget.Spend(4*entryCost + len(d.Name))
	p.properties[id] = d
}

func (p *profile) readEvents(c *pyjson.Cursor) {
	var e event
	for i := range c.Items() {
		e.read(c)
		switch {
		case e.isCall():
			if err := p.addCall(&e); err != nil {
				c.Fail(fmt.Errorf("%w: event %d of the trace, a %s: %w", schema.ErrNotSnapshot, i, e.name, err))
			}
		case len(e.bytes) > 0 && len(e.deviceType) > 0:
			c.Fail(fmt.Errorf("%w: event %d of the trace has the fields of a %s, and the name %+.40q", schema.ErrNotSnapshot, i, memoryName, e.name))
		case e.isAnnotation():
			if during, ok := e.interval(); ok {
				p.annotations = push(p.budget, p.annotations, annotation{during, validText(e.name)})
				p.budget.Spend(len(e.name))
			}
		case e.isFrame():
			p.stacks.addFrame(&e)
		}
	}
}

func (p *profile) addCall(e *event) error {
	c, on, err := e.call()
	if err != nil || c.bytes == 0 {
		return err
	}
	if !c.failed { // A program may ask for anything.
		err = p.sum.Add(c.size())
	}
	if err := cmp.Or(err, new(schema.Sum).Add(c.allocated), new(schema.Sum).Add(c.reserved)); err != nil {
		return err
	}
	calls := p.calls[on]
	if calls == nil {
		p.budget.Spend(4*entryCost + len(e.pid))
		calls = &deviceCalls{process: string(e.pid)}
		p.calls[on] = calls
	}
	if calls.process != string(e.pid) && on.kind != kindCPU {
		return fmt.Errorf("the processes %+.40q and %+.40q both use device %d; give each process's own trace", calls.process, e.pid, on.ordinal)
	}
	c.thread = p.stacks.threadOf(e)
	calls.list = push(p.budget, calls.list, c)
	return nil
}

func (p *profile) snapshot() *snapshot.Snapshot {
	snap := &snapshot.Snapshot{Source: snapshot.Profiler}
	ids := slices.SortedFunc(maps.Keys(p.calls), func(x, y deviceID) int {
		return cmp.Or(cmp.Compare(x.kind, y.kind), cmp.Compare(x.ordinal, y.ordinal))
	})
	// A snapshot has one kind of device. The CPU sorts first, so it is taken only if it is alone.
	kind := ids[len(ids)-1].kind
	if slices.ContainsFunc(ids, func(id deviceID) bool { return id.kind == kindCUDA }) {
		kind = kindCUDA
	}
	if kind == kindCPU {
		snap.Notes = append(snap.Notes, cpuNote)
	}
	leftOut := 0
	for _, id := range ids {
		if id.kind == kind && p.budget.Err() == nil {
			p.addDevice(snap, id)
		} else if id.kind != kindCPU {
			leftOut += len(p.calls[id].list)
		}
	}
	if leftOut > 0 {
		snap.Notes = append(snap.Notes, fmt.Sprintf("another kind of accelerator is left out, with its %s", textfmt.Count(leftOut, "event")))
	}
	snap.Annotations = p.marks(snap.Traces)
	return snap
}

func (p *profile) addDevice(snap *snapshot.Snapshot, id deviceID) {
	calls := p.calls[id].list
	sortCalls(calls)
	p.stacks.find(calls)
	for i := range calls {
		calls[i].nanos += p.baseNanos
	}
	b := &builder{budget: p.budget, trace: snapshot.Trace{Device: int(id.ordinal)}}
	if slices.ContainsFunc(calls, func(c call) bool { return c.addr == 0 && !c.failed }) { // as in PyTorch 1.9
		matchSizes(b, calls)
		if !slices.Contains(snap.Notes, bySizeNote) {
			snap.Notes = append(snap.Notes, bySizeNote)
		}
	} else {
		// The CPU's totals mix those of several allocators, and it has no cache.
		uncounted := slices.ContainsFunc(calls, func(c call) bool { return !c.hasTotals || c.allocatedBefore() < 0 })
		matchAddresses(b, calls, id.kind != kindCPU && !uncounted)
	}
	snap.Traces = append(snap.Traces, b.finish())
	if d, described := p.properties[id.ordinal]; described && id.kind != kindCPU {
		d.Ordinal = b.trace.Device
		snap.Devices = append(snap.Devices, d)
	}
}

// sortCalls puts calls in the order in which they were made. A file lists them thread by thread, and
// older ones have whole microseconds. Among calls of one time, the totals show which came next.
func sortCalls(calls []call) {
	const lookahead = 16
	slices.SortStableFunc(calls, func(x, y call) int { return cmp.Compare(x.nanos, y.nanos) })
	for i := 1; i < len(calls); i++ {
		for j := i; j < min(i+lookahead, len(calls)) && calls[j].nanos == calls[i].nanos; j++ {
			next := calls[j]
			overtakes := slices.ContainsFunc(calls[i:j], func(c call) bool { return c.thread == next.thread })
			if next.hasTotals && next.allocatedBefore() == calls[i-1].allocated && !overtakes {
				copy(calls[i+1:j+1], calls[i:j])
				calls[i] = next
				break
			}
		}
	}
}

func matchSizes(b *builder, calls []call) {
	m := newSizeMatcher(b)
	for i := 0; i < len(calls) && b.budget.Err() == nil; i++ {
		c := &calls[i]
		switch {
		case c.failed:
			m.emit(trace.OOM, c.event())
		case c.bytes > 0:
			m.alloc(c.event())
		default:
			m.free(c.event())
		}
	}
}

// Package torchprof reads what PyTorch's profiler says about memory: its
// Chrome traces, its raw memory timelines, and the data behind profile_plot.
//
// None of them has segments or streams. Each becomes a snapshot with traces alone.
package torchprof

import (
	"unsafe"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// madeUpBase is where made-up addresses begin: above those of a process, and exact in JavaScript.
const madeUpBase = 1 << 52

// entryCost is about what an entry of a map or a tree takes.
const entryCost = 64

const cpuNote = "the memory is the CPU's, and is shown as device 0"

// push appends an item. When the slice has to grow, b is charged for all of the new one, since the old
// one may not be collected for a while. After b has refused, the slice stays as it is.
func push[T any](b *budget.Budget, items []T, item T) []T {
	if len(items) == cap(items) {
		n := 2*len(items) + 1
		if !b.Spend(n * int(unsafe.Sizeof(item))) {
			return items
		}
		items = append(make([]T, 0, n), items...)
	}
	return append(items, item)
}

// builder makes one device's trace.
type builder struct {
	trace  snapshot.Trace
	events tree.Column[trace.Event] // These events have been emitted so far.
	budget *budget.Budget
	madeUp device.Size // So many bytes of the made-up addresses are taken.
}

func (b *builder) emit(action trace.Action, e trace.Event) {
	e.Action = action
	e.Device = b.trace.Device
	e.Seq = uint64(b.events.Len() + 1)
	if b.budget.Spend(int(unsafe.Sizeof(e))) { // This pays for the copy that finish makes.
		b.events.Add(e, b.budget)
	}
}

// finish returns the trace. It lacks its events if the budget has refused.
func (b *builder) finish() snapshot.Trace {
	t := b.trace
	if b.events.Len() > 0 && b.budget.Err() == nil {
		t.Events = make([]trace.Event, b.events.Len())
		for i := range t.Events {
			t.Events[i] = b.events.At(i)
		}
	}
	return t
}

// existed records a block that was live before the first event.
func (b *builder) existed(addr device.Ptr, size device.Size, label string) {
	block := snapshot.Block{Addr: addr, Size: size, Requested: size, State: snapshot.Allocated, Label: label}
	b.trace.Initial = push(b.budget, b.trace.Initial, block)
}

// newAddress makes up an address that no other block has had.
func (b *builder) newAddress(size device.Size) device.Ptr {
	addr := device.Ptr(madeUpBase).Add(b.madeUp)
	b.madeUp += size
	return addr
}

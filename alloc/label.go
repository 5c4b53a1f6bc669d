package alloc

import (
	"maps"
	"math"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// LabelStats is the live blocks that carry one label.
type LabelStats struct {
	Blocks    int64       `json:"blocks"`
	Bytes     device.Size `json:"bytes"` // as requested
	PeakBytes device.Size `json:"peak_bytes"`
}

// note is what is known of a block besides its place. Blocks without a stack share their label's.
type note struct {
	label *label
	stack *trace.Stack // of the allocation
	freed *trace.Stack // of the free, once there has been one
	guard device.Size  // bytes after the block that have been filled; guarded by debugger.mu
}

func (n *note) labelName() string {
	if n == nil {
		return ""
	}
	return n.label.String()
}

func (n *note) allocatedAt() *trace.Stack {
	if n == nil {
		return nil
	}
	return n.stack
}

func (n *note) freedAt() *trace.Stack {
	if n == nil {
		return nil
	}
	return n.freed
}

// stackOf returns the stack for one of a block's events.
func (n *note) stackOf(action trace.Action) *trace.Stack {
	if action == trace.Alloc {
		return n.allocatedAt()
	}
	return n.freedAt()
}

// ownFunctions starts the names of the calls that stacks leave out.
var ownFunctions = reflect.TypeFor[note]().PkgPath() + "."

// label counts the live blocks of one name. Its methods need no lock, and accept nil.
type label struct {
	name                string
	plain               note
	blocks, bytes, peak atomic.Int64 // blocks is negative once the table has dropped it
}

func (l *label) String() string {
	if l == nil {
		return ""
	}
	return l.name
}

func (l *label) plainNote() *note {
	if l == nil {
		return nil
	}
	return &l.plain
}

func (l *label) dropped() bool { return l != nil && l.blocks.Load() < 0 }

func (l *label) remove(size device.Size) {
	if l != nil {
		l.bytes.Add(-int64(size))
		l.blocks.Add(-1)
	}
}

// setNote counts a live block under its label. It needs the heap's lock.
func (n *node) setNote(to *note) {
	n.note = to
	l := to.label
	if l == nil {
		return
	}
	for l.blocks.Add(1) <= 0 { // it was dropped while it had no blocks
		l = n.heap.alloc.labels.intern(l.name)
		if to.stack == nil {
			n.note = &l.plain
		} else {
			to.label = l
		}
	}
	for bytes := l.bytes.Add(int64(n.requested)); ; {
		if peak := l.peak.Load(); bytes <= peak || l.peak.CompareAndSwap(peak, bytes) {
			return
		}
	}
}

// labelsKept is how many labels there can be before those without blocks are dropped.
// A program that numbers its steps must not leak.
const labelsKept = 4096

// labelTable's lock is taken last.
type labelTable struct {
	mu      sync.Mutex
	byName  map[string]*label
	survive int // labels left by the last sweep
}

// intern returns nil for the empty name.
func (t *labelTable) intern(name string) *label {
	if name == "" {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.byName[name]; l != nil {
		return l
	}
	if len(t.byName) >= max(labelsKept, 2*t.survive) {
		maps.DeleteFunc(t.byName, func(_ string, l *label) bool { return l.blocks.CompareAndSwap(0, math.MinInt64/2) })
		t.survive = len(t.byName)
	}
	l := &label{name: name}
	l.plain.label, t.byName[name] = l, l
	return l
}

func (t *labelTable) resetPeaks() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.byName {
		l.peak.Store(l.bytes.Load())
	}
}

// SetLabel names a live block in statistics, snapshots, events and errors, in
// place of any earlier label. The empty name removes it.
func (a *Allocator) SetLabel(b Block, name string) error {
	if a.unmade() {
		return errNoAllocator
	}
	return a.withBlock(b, func(n *node) error {
		l, old := n.heap.alloc.labels.intern(name), n.note
		if old != nil {
			old.label.remove(n.requested)
		}
		switch {
		case old != nil && old.stack != nil:
			old.label = l
			n.setNote(old)
		case l != nil:
			n.setNote(&l.plain)
		default:
			n.note = nil
		}
		return nil
	})
}

// Labels returns the statistics of each label on device memory. Beyond 4,096
// labels, those without live blocks may be forgotten.
func (a *Allocator) Labels() map[string]LabelStats {
	if a.unmade() {
		return nil
	}
	a.lockAll()
	defer a.unlockAll()
	a.labels.mu.Lock()
	defer a.labels.mu.Unlock()
	stats := map[string]LabelStats{}
	for name, l := range a.labels.byName {
		stats[name] = LabelStats{l.blocks.Load(), device.Size(l.bytes.Load()), device.Size(l.peak.Load())}
	}
	return stats
}

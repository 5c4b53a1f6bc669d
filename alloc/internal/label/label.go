// Package label counts the live blocks that carry each label, and keeps what else is known of a block besides its place.
//
// A program that numbers its steps makes labels without end, so a [Table] forgets those that have no blocks once
// there are many. A scope may still point to such a label. [Table.Attach] then finds or makes its successor.
package label

import (
	"maps"
	"math"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// Meta describes a block. Blocks without stacks share the Meta of their label, so that a
// cache hit makes no garbage. A nil Meta means that there is no label and no stack.
type Meta struct {
	Label       *Label
	AllocatedAt *trace.Stack
	// The remaining fields are set only in a Meta of the block's own.
	FreedAt *trace.Stack
	Guard   device.Size // This is how many bytes after the block debug mode has filled. Debug mode's lock guards it.
}

// Name returns the name of the block's label, or "".
func (m *Meta) Name() string {
	if m == nil {
		return ""
	}
	return m.Label.Name()
}

// Stack returns where the block was allocated, or nil.
func (m *Meta) Stack() *trace.Stack {
	if m == nil {
		return nil
	}
	return m.AllocatedAt
}

// Freed returns the Meta of the same block, once it has been freed with the given stack.
func (m *Meta) Freed(at *trace.Stack) *Meta {
	switch {
	case m == nil:
		m = &Meta{}
	case m.AllocatedAt == nil: // The block is from before stacks were recorded, and shares its label's Meta.
		m = &Meta{Label: m.Label}
	}
	m.FreedAt = at
	return m
}

// Detach stops counting a block of the given size under its label.
func (m *Meta) Detach(size device.Size) {
	if m != nil && m.Label != nil {
		m.Label.bytes.Add(-int64(size))
		m.Label.blocks.Add(-1)
	}
}

// Label counts the live blocks of one name. It is safe for concurrent use. A nil Label is the empty name.
type Label struct {
	name        string
	shared      Meta
	blocks      atomic.Int64 // It is negative once the table has forgotten the label.
	bytes, peak atomic.Int64
}

// forgotten is far enough below zero that no number of late attachments makes it positive.
const forgotten = math.MinInt64 / 2

// Name returns the label's name.
func (l *Label) Name() string {
	if l == nil {
		return ""
	}
	return l.name
}

// Meta returns the Meta of a block that has this label, and the given stack if that is not nil.
func (l *Label) Meta(allocatedAt *trace.Stack) *Meta {
	switch {
	case allocatedAt != nil:
		return &Meta{Label: l, AllocatedAt: allocatedAt}
	case l != nil:
		return &l.shared
	}
	return nil
}

// Forgotten reports whether the table no longer has the label.
func (l *Label) Forgotten() bool { return l.blocks.Load() < 0 }

// labelsKept is how many labels a table can have before it forgets those without blocks.
const labelsKept = 4096

// Table has the labels of one allocator. It is safe for concurrent use, and its lock is taken last. The zero Table is empty.
type Table struct {
	mu        sync.Mutex
	byName    map[string]*Label
	survivors int // This many labels were left by the last sweep.
}

// Intern returns the label with the given name, which is nil for the empty name.
func (t *Table) Intern(name string) *Label {
	if name == "" {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if l := t.byName[name]; l != nil {
		return l
	}
	if t.byName == nil {
		t.byName = map[string]*Label{}
	}
	if len(t.byName) >= max(labelsKept, 2*t.survivors) {
		maps.DeleteFunc(t.byName, func(_ string, l *Label) bool { return l.blocks.CompareAndSwap(0, forgotten) })
		t.survivors = len(t.byName)
	}
	l := &Label{name: name}
	l.shared.Label = l
	t.byName[name] = l
	return l
}

// Attach counts a live block under the label in m, which is not nil. It returns the Meta that the block is to keep.
func (t *Table) Attach(m *Meta, size device.Size) *Meta {
	l := m.Label
	if l == nil {
		return m
	}
	for l.blocks.Add(1) <= 0 { // The table has forgotten the label since the caller got it.
		l = t.Intern(l.name)
		m = m.Relabel(l)
	}
	bytes := l.bytes.Add(int64(size))
	for {
		peak := l.peak.Load()
		if bytes <= peak || l.peak.CompareAndSwap(peak, bytes) {
			return m
		}
	}
}

// Relabel returns the Meta of the same block with another label. It changes no count.
func (m *Meta) Relabel(l *Label) *Meta {
	if m.Stack() == nil {
		return l.Meta(nil)
	}
	m.Label = l
	return m
}

// Stats is the live blocks that carry one label. It has the fields of alloc.LabelStats.
type Stats struct {
	Blocks           int64
	Bytes, PeakBytes device.Size
}

// Stats returns the counts of every label by name.
func (t *Table) Stats() map[string]Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := make(map[string]Stats, len(t.byName))
	for name, l := range t.byName {
		all[name] = Stats{l.blocks.Load(), device.Size(l.bytes.Load()), device.Size(l.peak.Load())}
	}
	return all
}

// ResetPeaks sets each label's peak to its current bytes.
func (t *Table) ResetPeaks() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range t.byName {
		l.peak.Store(l.bytes.Load())
	}
}

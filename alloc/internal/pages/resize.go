package pages

import (
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
)

// This file has what it takes to resize a block.

// Split takes in that a block has been divided at an address.
func (t *Table[D]) Split(p device.Ptr) {
	if m := t.At(p); m.start < p {
		m.hold()
	}
}

// Join takes in that the two blocks that meet at an address have become one.
func (t *Table[D]) Join(p device.Ptr) {
	if m := t.At(p); m.start < p {
		m.blocks--
	}
}

// Within returns a copy of the part of All that lies wholly between two addresses.
func (t *Table[D]) Within(from, to device.Ptr) []*Mapping[D] {
	return slices.DeleteFunc(slices.Clone(t.Between(from, to)), func(m *Mapping[D]) bool { return m.start < from || m.end > to })
}

// Outside returns the current mapping of a page that is in no range, so that a step can map it in one. It is never idle.
func Outside[D any](start device.Ptr, size device.Size, data D) *Mapping[D] {
	m := NewTable[D](start, size, nil).Begin(Step[D]{Action: Create, Addr: start, Size: size})
	m.inTransit, m.Data = false, data
	m.page.fromOutside = true
	return m
}

// FromOutside reports whether the mapping's page has come from [Outside].
func (m *Mapping[D]) FromOutside() bool { return m.page.fromOutside }

// MakeCurrent makes an alias current, and counts a block on it. The page's current mapping has no blocks, and work on the same stream may use it up to the given point.
func (m *Mapping[D]) MakeCurrent(now fence.Point) {
	from := m.page.current.Load()
	from.since = now
	m.table.move(from, m)
	m.hold()
}

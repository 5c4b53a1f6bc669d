// Package pages keeps track of the physical memory under ranges of addresses.
//
// A page is one physical allocation. A [Mapping] is a page at an address, with a count of the blocks that overlap
// it. A page may have several mappings, in one range or in those of several streams. Exactly one of them is current: the one
// that the page is in use through, or was last. The others are aliases, and have no blocks.
//
//	addresses   | block |   hole    | block |   block    |
//	mappings    |   A   | (B) | (C) |   D   |  B  |  C   |     (B) and (C) are aliases
//
// So the pages under a hole can also serve the top of the range. When a later block takes the hole,
// they become current there again, which needs no driver call. A loop therefore soon has all the mappings that it needs.
//
// A [Table] has the mappings of one range. A hit calls [Table.Use], and a free calls [Table.Release]. If Use
// fails, a [Claim] says step by step what the driver must do. This package takes no lock and calls no device.
// One lock guards each table, and a function says so if it needs the locks of other tables too.
package pages

import (
	"cmp"
	"iter"
	"slices"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
)

const (
	unitBits = 21
	// Unit is the smallest page. It divides the size of every page, and the offset of every mapping in its range.
	Unit device.Size = 1 << unitBits
)

// page is one physical allocation.
type page[D any] struct {
	// current changes under the locks of the tables of the old mapping and the new. Hits in other tables read it.
	current atomic.Pointer[Mapping[D]]
	// mappings changes on misses alone, under a lock that all tables share.
	mappings    []*Mapping[D]
	fromOutside bool // It never changes.
}

// Mapping is a page at an address. D is what its owner knows of it.
type Mapping[D any] struct {
	// What a hit uses comes first.
	end         device.Ptr
	next        *Mapping[D] // This is the mapping that starts where this one ends, if there is one.
	blocks      int32       // This counts the blocks that overlap it, and the claims that depend on it.
	ready       bool        // It is current and not in transit, so a hit can use it as it is.
	changed     bool        // It is in its table's list of changes.
	inTransit   bool        // The driver is mapping or unmapping it, or is about to.
	since       fence.Point
	page        *page[D]
	table       *Table[D]
	start       device.Ptr
	nextChanged *Mapping[D]

	Data D
}

// Addr returns the mapping's address.
func (m *Mapping[D]) Addr() device.Ptr { return m.start }

// Size returns the size of the page.
func (m *Mapping[D]) Size() device.Size { return device.Size(m.end - m.start) }

// Current reports whether the page is in use through this mapping, or was last.
func (m *Mapping[D]) Current() bool { return m.page.current.Load() == m }

// Idle reports whether the mapping is current and has no blocks.
func (m *Mapping[D]) Idle() bool { return m.ready && m.blocks == 0 }

// Spare reports whether the mapping is an alias that nothing depends on, so that it can be unmapped once Since has passed.
func (m *Mapping[D]) Spare() bool { return !m.Current() && !m.inTransit && m.blocks == 0 }

// Claimable reports whether a claim can take the mapping or unmap it. It can do neither to one in
// transit, nor to one whose page Resize has moved while the driver is making an alias of it.
func (m *Mapping[D]) Claimable() bool { return m.ready || m.Spare() }

// Since returns the point on the range's stream after which no work uses a mapping that has no blocks.
// If the mapping is current, no work uses the page through another mapping after that point either.
func (m *Mapping[D]) Since() fence.Point { return m.since }

// Aliases returns the other mappings of the page. The caller holds the lock that all tables share.
func (m *Mapping[D]) Aliases() []*Mapping[D] {
	return slices.DeleteFunc(slices.Clone(m.page.mappings), func(other *Mapping[D]) bool { return other == m })
}

// Shared reports whether Aliases would return any.
func (m *Mapping[D]) Shared() bool { return len(m.page.mappings) > 1 }

// Table has the mappings in one range, all of whose blocks belong to one stream.
type Table[D any] struct {
	start    device.Ptr
	slots    []*Mapping[D] // There is one for each Unit of addresses, up to the highest that has been mapped.
	changed  *Mapping[D]
	onMove   func(from, to *Mapping[D])
	end      device.Ptr
	mappings []*Mapping[D] // They are in the order of their addresses.

	// Withheld keeps the table's pages from being given another use.
	Withheld bool
}

// NewTable returns the table of a range that has no mappings. It calls onMove when a page gets a new current mapping in this table.
func NewTable[D any](start device.Ptr, size device.Size, onMove func(from, to *Mapping[D])) *Table[D] {
	return &Table[D]{start: start, end: start.Add(size), onMove: onMove}
}

// At returns the mapping that holds an address of the range, or nil.
func (t *Table[D]) At(p device.Ptr) *Mapping[D] {
	if slot := uint(p-t.start) >> unitBits; slot < uint(len(t.slots)) {
		return t.slots[slot]
	}
	return nil
}

// All returns the mappings in the order of their addresses. The caller must not change the slice.
func (t *Table[D]) All() []*Mapping[D] { return t.mappings }

// LargestGap returns the longest stretch of the range that has no mapping, between two addresses.
func (t *Table[D]) LargestGap(from, to device.Ptr) (start device.Ptr, size device.Size) {
	consider := func(end device.Ptr) {
		if end > from && device.Size(end-from) > size {
			start, size = from, device.Size(end-from)
		}
	}
	for _, m := range t.Between(from, to) {
		consider(m.start)
		from = m.end
	}
	consider(to)
	return start, size
}

// Between returns the part of All that overlaps the addresses from one up to another.
func (t *Table[D]) Between(from, to device.Ptr) []*Mapping[D] {
	first, _ := slices.BinarySearchFunc(t.mappings, from, func(m *Mapping[D], p device.Ptr) int { return cmp.Compare(m.end-1, p) })
	return t.mappings[first:max(first, t.indexOf(to))]
}

// indexOf returns the number of mappings that start below an address.
func (t *Table[D]) indexOf(p device.Ptr) int {
	i, _ := slices.BinarySearchFunc(t.mappings, p, func(m *Mapping[D], p device.Ptr) int { return cmp.Compare(m.start, p) })
	return i
}

// Use counts a new block on the mappings under it. It reports false, and counts nothing, if an address has no page that the stream can use at once.
func (t *Table[D]) Use(from, to device.Ptr) bool {
	first := t.At(from)
	m := first
	for ; m != nil && (m.ready || t.moveWithin(m)); m = m.next {
		m.hold()
		if m.end >= to {
			return true
		}
	}
	for held := first; held != m; held = held.next {
		held.blocks--
	}
	return false
}

// Release undoes Use for a block that has been freed. Work on the range's stream may use the block up to the given point.
func (t *Table[D]) Release(from, to device.Ptr, now fence.Point) {
	for m := t.At(from); ; m = m.next {
		m.release(now)
		if m.end >= to {
			return
		}
	}
}

func (m *Mapping[D]) hold() {
	m.blocks++
	m.NoteChanged()
}

func (m *Mapping[D]) release(now fence.Point) {
	m.blocks--
	m.since = now
	m.NoteChanged()
}

// moveWithin makes an alias current, if its page is idle in the same table. The stream orders the work through the two mappings.
func (t *Table[D]) moveWithin(to *Mapping[D]) bool {
	from := to.page.current.Load()
	if to.inTransit || from.table != t || !from.Idle() {
		return false
	}
	to.since = from.since
	t.move(from, to)
	return true
}

// move changes the current mapping of a page. The caller holds the locks of both tables.
func (t *Table[D]) move(from, to *Mapping[D]) {
	from.ready, to.ready = false, true
	to.page.current.Store(to)
	from.NoteChanged()
	to.NoteChanged()
	t.onMove(from, to)
}

// NoteChanged has the next call to Changes yield the mapping.
func (m *Mapping[D]) NoteChanged() {
	if !m.changed {
		m.changed = true
		m.nextChanged = m.table.changed
		m.table.changed = m
	}
}

// HasChanges reports whether Changes would yield anything.
func (t *Table[D]) HasChanges() bool { return t.changed != nil }

// Changes yields the mappings that may have become idle, or have stopped being so, since the last call.
func (t *Table[D]) Changes() iter.Seq[*Mapping[D]] {
	return func(yield func(*Mapping[D]) bool) {
		for more := true; more && t.changed != nil; {
			m := t.changed
			t.changed = m.nextChanged
			m.nextChanged, m.changed = nil, false
			more = yield(m)
		}
	}
}

// The remaining functions need the lock that all tables share, besides that of the mapping's table.

// add enters a mapping of a page in transit, at addresses that have none.
func (t *Table[D]) add(start device.Ptr, size device.Size, p *page[D]) *Mapping[D] {
	m := &Mapping[D]{start: start, end: start.Add(size), page: p, table: t, inTransit: true}
	p.mappings = append(p.mappings, m)
	t.mappings = slices.Insert(t.mappings, t.indexOf(start), m)
	t.fill(m, m)
	m.next = t.At(m.end)
	return m
}

// fill sets the slots of a mapping's addresses, and the link of the mapping below.
func (t *Table[D]) fill(at, with *Mapping[D]) {
	end := int(at.end-t.start) >> unitBits
	t.slots = append(t.slots, make([]*Mapping[D], max(end-len(t.slots), 0))...)
	for slot := int(at.start-t.start) >> unitBits; slot < end; slot++ {
		t.slots[slot] = with
	}
	if below := t.At(at.start - 1); below != nil {
		below.next = with
	}
}

// Arrive ends the transit of a new mapping, which the driver has made.
func (m *Mapping[D]) Arrive() {
	m.inTransit, m.ready = false, m.Current()
	m.NoteChanged()
}

// Leave puts a mapping in transit for good. It must be spare, or idle and not shared.
func (m *Mapping[D]) Leave() { m.inTransit, m.ready = true, false }

// Remove forgets a mapping in transit, which the driver has unmapped or has failed to make.
func (m *Mapping[D]) Remove() {
	t := m.table
	m.page.mappings = slices.DeleteFunc(m.page.mappings, func(other *Mapping[D]) bool { return other == m })
	i := t.indexOf(m.start)
	t.mappings = slices.Delete(t.mappings, i, i+1)
	t.fill(m, nil)
}

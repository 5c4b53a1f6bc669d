package pages

import (
	"math/bits"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/device"
)

// Claim puts pages under a block for which [Table.Use] has failed. The caller has set the block's addresses aside. It calls Next, takes
// that step without any lock, and repeats. Other goroutines may use the tables meanwhile, so each step is chosen afresh.
type Claim[D any] struct {
	table *Table[D]
	block span
	gaps  []span        // These parts of the block have no page yet. The lowest comes first.
	held  []*Mapping[D] // The block is counted on these.
}

type span struct{ from, to device.Ptr }

// Action is what a step asks of the caller.
type Action uint8

// The actions.
const (
	Done         Action = iota // Every address has a page, and the block is counted as by Use.
	Await                      // Wait for Since of the mapping, whose page is idle on another stream.
	Unmap                      // Unmap the mapping, which is spare and in the way, once its Since has passed.
	AwaitTransit               // Wait until the mapping is claimable, or has gone.
	Alias                      // Map the page of the source at the addresses.
	Create                     // Map a new page at the addresses.
)

// Step is the next thing to do for a claim.
type Step[D any] struct {
	Action  Action
	Mapping *Mapping[D] // For Alias, this is the source. For Done and Create, it is nil.
	Since   fence.Point // For Await and Unmap, this is the mapping's.
	Addr    device.Ptr
	Size    device.Size
}

// Rules says how a claim chooses its pages.
type Rules[D any] struct {
	// PageSize is the size of a new page, a power of two. A page is smaller where its neighbours leave less room.
	PageSize device.Size
	// LastPage is how small a new page gets so as not to reach far beyond the end of the block.
	LastPage device.Size
	// Growth is how many bytes of new pages are preferred to idle ones.
	Growth device.Size
	// Exact keeps a page from reaching beyond the units that the block touches.
	Exact bool
	// Tables has those whose idle pages the claim may take, its own too. The caller holds all their locks.
	Tables []*Table[D]
	// Busy has the streams that are not worth waiting for.
	Busy map[*fence.Timeline]bool
}

// NewClaim returns a claim for a block in the table's range.
func (t *Table[D]) NewClaim(from, to device.Ptr) *Claim[D] {
	return &Claim[D]{table: t, block: span{from, to}, gaps: []span{{from, to}}}
}

// Exclude leaves the addresses from one up to another to the caller. It comes before the first step.
func (c *Claim[D]) Exclude(from, to device.Ptr) {
	if from < to {
		c.gaps = slices.DeleteFunc([]span{{c.block.from, from}, {to, c.block.to}}, func(s span) bool { return s.from >= s.to })
	}
}

// NotInUse is [Table.NotInUse] for the parts of the block that have no page yet.
func (c *Claim[D]) NotInUse() (sum device.Size) {
	for _, gap := range c.gaps {
		sum += c.table.NotInUse(gap.from, gap.to)
	}
	return sum
}

// NotInUse returns the least memory that a block at these addresses would put in use: the units that it touches, apart from those in mappings that have blocks.
func (t *Table[D]) NotInUse(from, to device.Ptr) device.Size {
	all := t.unitsOf(span{from, to})
	sum := all.to - all.from
	for _, m := range t.Between(from, to) {
		if m.blocks > 0 {
			sum -= min(m.end, all.to) - max(m.start, all.from)
		}
	}
	return device.Size(sum)
}

// unitsOf widens a span to whole units.
func (t *Table[D]) unitsOf(s span) span {
	return span{t.slotOf(s.from, Unit).from, t.slotOf(s.to-1, Unit).to}
}

// Abandon takes the block off the mappings that it has been counted on.
func (c *Claim[D]) Abandon(now fence.Point) {
	for _, m := range c.held {
		m.release(now)
	}
	c.held = nil
}

// Next returns the next step.
func (c *Claim[D]) Next(rules Rules[D]) Step[D] {
	if owner := c.takeMapped(rules); owner != nil {
		return Step[D]{Action: Await, Mapping: owner, Since: owner.since}
	}
	if len(c.gaps) == 0 {
		return Step[D]{Action: Done}
	}
	t, p := c.table, c.gaps[0].from
	if m := t.At(p); m != nil && m.Spare() {
		return Step[D]{Action: Unmap, Mapping: m, Since: m.since}
	} else if m != nil {
		return Step[D]{Action: AwaitTransit, Mapping: m}
	}

	step := c.choosePage(p, rules)
	if source := step.Mapping; source != nil && source.table != t && !source.since.Passed() {
		return Step[D]{Action: Await, Mapping: source, Since: source.since}
	}
	slot := t.slotOf(p, step.Size)
	if inTheWay := t.Between(slot.from, slot.to); len(inTheWay) > 0 {
		return Step[D]{Action: Unmap, Mapping: inTheWay[0], Since: inTheWay[0].since}
	}
	step.Addr = slot.from
	return step
}

// choosePage returns a step that is Alias or Create, without its address, for the first address of the first gap.
func (c *Claim[D]) choosePage(p device.Ptr, rules Rules[D]) Step[D] {
	t, end := c.table, c.gaps[0].to
	size := c.room(p, rules)
	if size > rules.Growth {
		var least device.Size // Small pages in a large gap would multiply the maps, now and each time that they move.
		if t.slotOf(p, size).to <= end && !rules.Exact {
			least = size / 2
		}
		if source := c.idlePage(least, size, rules); source != nil {
			return Step[D]{Action: Alias, Mapping: source, Size: source.Size()}
		}
	}
	for size > rules.LastPage && t.slotOf(p, size).to >= end.Add(rules.LastPage) {
		size /= 2
	}
	return Step[D]{Action: Create, Size: size}
}

// takeMapped counts the block on the mappings in its gaps whose pages can be had. They come before all else, so that none of those
// pages is mapped a second time for the same block. If one is idle on another stream and is worth waiting for, its current mapping is returned.
func (c *Claim[D]) takeMapped(rules Rules[D]) (await *Mapping[D]) {
	t := c.table
	var left []span
	for _, gap := range c.gaps {
		for _, m := range t.Between(gap.from, gap.to) {
			owner := m.page.current.Load()
			switch {
			case m.ready || t.moveWithin(m):
			case m.inTransit || !rules.offers(owner):
				continue
			case owner.since.Passed():
				t.move(owner, m)
			default:
				await = owner
				continue
			}
			m.hold()
			c.held = append(c.held, m)
			if gap.from < m.start {
				left = append(left, span{gap.from, m.start})
			}
			gap.from = m.end
		}
		if gap.from < gap.to {
			left = append(left, gap)
		}
	}
	c.gaps = left
	return await
}

// offers reports whether a mapping's page can pass to another stream, now or after a wait that is worth making.
func (r *Rules[D]) offers(m *Mapping[D]) bool {
	return m.Idle() && !m.table.Withheld && r.finishesWith(m)
}

// finishesWith reports whether the stream of a mapping that has no blocks has finished with it, or is worth waiting for.
func (r *Rules[D]) finishesWith(m *Mapping[D]) bool {
	return m.since.Passed() || !r.Busy[m.since.Timeline()]
}

// slotOf returns the addresses of a page of the given size that holds p. A claim puts a page at a multiple of its size, so that pages of all sizes tile the range.
func (t *Table[D]) slotOf(p device.Ptr, size device.Size) span {
	from := t.start.Add(device.Size(p-t.start) &^ (size - 1))
	return span{from, from.Add(size)}
}

// room returns the size of the largest slot round p, up to PageSize, in which every mapping can be unmapped.
func (c *Claim[D]) room(p device.Ptr, rules Rules[D]) device.Size {
	t, size := c.table, rules.PageSize
	bounds := span{t.start, t.end}
	if rules.Exact {
		bounds = t.unitsOf(c.block)
	}
	stays := func(m *Mapping[D]) bool { return !m.Spare() || !rules.finishesWith(m) }
	for ; size > Unit; size /= 2 {
		slot := t.slotOf(p, size)
		if bounds.from <= slot.from && slot.to <= bounds.to && !slices.ContainsFunc(t.Between(slot.from, slot.to), stays) {
			break
		}
	}
	return size
}

// idlePage returns the current mapping of an idle page between two sizes, or nil. The stream's own pages
// come first. Among them the highest does, because first fit will need its addresses last.
func (c *Claim[D]) idlePage(least, most device.Size, rules Rules[D]) *Mapping[D] {
	fits := func(m *Mapping[D]) bool {
		return least <= m.Size() && m.Size() <= most && bits.OnesCount64(uint64(m.Size())) == 1
	}
	for _, m := range slices.Backward(c.table.mappings) {
		if m.Idle() && fits(m) && !c.table.Withheld {
			return m
		}
	}
	for _, t := range rules.Tables {
		for _, m := range slices.Backward(t.mappings) {
			if rules.offers(m) && fits(m) {
				return m
			}
		}
	}
	return nil
}

// Begin enters the mapping of a step that is Alias or Create, in transit. The caller then calls the driver, and after it ReleaseSource, and
// Arrive or Remove. Until then, the source counts a block, so that it stays mapped. A hit may still take its page, and the alias is then spare.
func (t *Table[D]) Begin(s Step[D]) *Mapping[D] {
	if s.Action == Alias {
		s.Mapping.hold()
		return t.add(s.Addr, s.Size, s.Mapping.page)
	}
	m := t.add(s.Addr, s.Size, new(page[D]))
	m.page.current.Store(m)
	return m
}

// ReleaseSource lets go of the step's source, if it has one. It needs the lock of the source's table.
func (s Step[D]) ReleaseSource() {
	if s.Action == Alias {
		s.Mapping.blocks--
		s.Mapping.NoteChanged()
	}
}

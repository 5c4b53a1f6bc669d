package torchprof

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// earlierLabel marks the one block that stands for all that was allocated before the profile and not freed in it.
const earlierLabel = "before the profile"

// addressMatcher builds a trace from calls that have addresses.
//
// The profiler misses the calls of threads that it does not follow. So an allocation may land on a block
// that was never seen freed, and a free may be of a block that was never seen allocated. The matcher adds
// the missing call at the moment that it learns of it. The allocator's totals keep the bytes right meanwhile.
type addressMatcher struct {
	*builder
	counted bool             // Every call has the allocator's totals.
	used    extent.Map[bool] // These are the addresses that blocks have had, with true for a live block.
	earlier device.Size      // So many bytes from before the profile are not in any known block.
	sum     device.Size      // This is the bytes of the live blocks, plus earlier.

	// As of the latest total:
	missed   device.Size // The allocator's total exceeds sum by so much.
	reserved device.Size
}

func matchAddresses(b *builder, calls []call, counted bool) {
	m := &addressMatcher{builder: b, counted: counted, used: extent.New[bool]()}
	first := &calls[0]
	if first.hasTotals {
		m.earlier = max(first.allocatedBefore(), 0)
		m.sum = m.earlier
	}
	if m.earlier > 0 {
		m.count(m.earlier, first.reserved)
	}
	for i := 0; i < len(calls) && b.budget.Err() == nil; i++ {
		c := &calls[i]
		if c.allocatedBefore() > m.sum+m.missed { // Missed allocations came before this call, and may have made the peak.
			m.count(c.allocatedBefore(), max(m.reserved, c.allocatedBefore()))
		}
		switch {
		case c.failed:
			m.fail(c)
		case c.bytes > 0:
			m.alloc(c, c.allocated)
		default:
			m.free(c)
		}
	}
	if m.earlier > 0 {
		m.existed(m.newAddress(m.earlier), m.earlier, earlierLabel)
	}
}

// count records the allocator's totals as of the latest event, unless they follow from the earlier ones.
func (m *addressMatcher) count(allocated, reserved device.Size) {
	missed := allocated - m.sum
	if !m.counted || missed == m.missed && reserved == m.reserved {
		return
	}
	m.missed = missed
	m.reserved = reserved
	total := snapshot.Total{Seq: uint64(m.events.Len()), Allocated: allocated, Reserved: reserved}
	m.trace.Totals = push(m.budget, m.trace.Totals, total)
}

// alloc makes the block of c live, after which the allocator has so many bytes allocated.
func (m *addressMatcher) alloc(c *call, allocated device.Size) {
	e := c.event()
	for _, old := range m.used.Overlapping(e.Addr, e.Size) {
		if old.Value {
			m.release(trace.Event{Addr: old.Start, Size: old.Size, UnixMicro: e.UnixMicro}, allocated-e.Size, c.reserved)
		}
	}
	m.used.Cut(e.Addr, e.Size)
	m.used.Put(e.Addr, e.Size, true)
	m.budget.Spend(entryCost)
	m.sum += e.Size
	if c.bytes < 0 { // The stack is that of the free which revealed the block.
		e.Stack = nil
	}
	m.emit(trace.Alloc, e)
	m.count(allocated, c.reserved)
}

// flushed marks the event at which the totals show that memory was given back before a failure.
// Without it, the lower totals would replace those of the previous call, which may be the peak.
var flushed = &trace.Recorded{Action: "cache_flush"}

// fail records a failure. The reports describe the moment before it, so that moment must have the failure's totals.
func (m *addressMatcher) fail(c *call) {
	if m.counted && (c.reserved < m.reserved || c.allocated < m.sum+m.missed) {
		m.emit(trace.Unknown, trace.Event{UnixMicro: c.event().UnixMicro, Recorded: flushed})
	}
	m.count(c.allocated, c.reserved)
	m.emit(trace.OOM, c.event())
}

func (m *addressMatcher) free(c *call) {
	e := c.event()
	block, known := m.used.Get(e.Addr)
	switch {
	case known && block.Value && block.Size == e.Size:
	case len(m.used.Overlapping(e.Addr, e.Size)) == 0 && (e.Size <= m.earlier || !m.counted):
		m.existed(e.Addr, e.Size, "")
		m.earlier = max(m.earlier-e.Size, 0)
	default:
		m.alloc(c, c.allocatedBefore())
	}
	m.release(e, c.allocated, c.reserved)
}

func (m *addressMatcher) release(e trace.Event, allocated, reserved device.Size) {
	m.used.Put(e.Addr, e.Size, false)
	m.sum -= e.Size
	m.emit(trace.FreeRequested, e)
	m.count(allocated, reserved)
	m.emit(trace.FreeCompleted, e)
}

package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// account adds up a set of heaps: those of one pool, or of all. Allocator.mu guards it.
type account struct {
	heaps    []*heap
	limit    device.Size // 0 if there is none
	promised device.Size // bytes being mapped, and not yet counted as reserved

	counters Counters
	mapped   BySize[int64]
	reserved BySize[device.Size]

	peaks   [tallies]counts // read under every lock
	gone    [tallies]counts // the shares of heaps that have gone during a lead
	whole   ledger          // of all its heaps, during a term of joint booking
	added   [kinds]counts   // by heaps that are gone
	atReset [kinds]counts   // the gauges when the sums last started from zero
}

// accounts returns the two that count p's segments.
func (p *Pool) accounts() [2]*account { return [2]*account{&p.account, &p.alloc.account} }

// count changes the counters of p and of its allocator. It takes a.mu.
func (p *Pool) count(change func(*Counters)) {
	p.alloc.mu.Lock()
	defer p.alloc.mu.Unlock()
	for _, c := range p.accounts() {
		change(&c.counters)
	}
}

// drop takes out a heap that is empty for good. It needs Allocator.mu.
func (c *account) drop(h *heap) {
	c.heaps = slices.DeleteFunc(c.heaps, func(other *heap) bool { return other == h })
	for k := range kinds {
		for g := range gauges {
			c.added[k][g] += h.ledger.added(k, g)
		}
	}
	h.mu.Lock()
	h.joined = false // the end of the term will not reach it, and a caller may yet unlock it
	h.mu.Unlock()
	if h.alloc.lead.leader != nil {
		for k, g := range eachGauge {
			c.gone[k][g] += h.ledger.share[k][g]
			c.raisePeak(k, g, c.gone[k][g]) // now, since a closed pool may be forgotten before the lead ends
		}
	}
}

// total needs every lock.
func (c *account) total(k kind, g gauge) (sum int64) {
	for _, h := range c.heaps {
		sum += h.ledger.value(k, g)
	}
	return sum
}

// bytes is total for both kinds.
func (c *account) bytes(g gauge) device.Size { return device.Size(c.total(bothKinds, g)) }

// headroom raises a peak if it has been passed, and returns the room below it. It needs every lock.
func (c *account) headroom(k kind, g gauge) int64 { return c.raisePeak(k, g, c.total(k, g)) }

func (c *account) raisePeak(k kind, g gauge, total int64) int64 {
	peak := &c.peaks[k][g]
	*peak = max(*peak, total)
	return *peak - total
}

// unlimited is the ceiling where there is none.
const unlimited = 4 * maxRequest

// ceiling returns the most that may be reserved under c.
func (c *account) ceiling() device.Size {
	if c.limit == 0 {
		return unlimited
	}
	return min(c.limit, unlimited)
}

// ceiling also heeds the memory fraction. It needs a.mu.
func (a *Allocator) ceiling() device.Size {
	if fraction := a.tuning.Load().fraction; fraction < 1 {
		// At least a byte, since a limit of 0 would be reported as none.
		return min(a.account.ceiling(), max(device.Size(fraction*float64(a.info.Capacity)), 1))
	}
	return a.account.ceiling()
}

// room returns what is left under the pool's limit and under the allocator's. It needs a.mu.
func (p *Pool) room() (own, shared device.Size) {
	return p.ceiling() - p.reserved.All.Current, p.alloc.ceiling() - p.alloc.reserved.All.Current
}

// promise sets size bytes aside under the limits. It needs a.mu.
func (p *Pool) promise(size device.Size) error {
	switch own, shared := p.room(); {
	case size > min(own, shared):
		return ErrOutOfMemory
	case size > min(own-p.promised, shared-p.alloc.promised):
		return errCrowded
	}
	p.addPromised(size)
	return nil
}

// addPromised needs a.mu.
func (p *Pool) addPromised(size device.Size) {
	for _, c := range p.accounts() {
		c.promised += size
	}
}

// setBacked books that s has got its memory, or has lost it, in the statistics and the history. It needs a.mu.
func (s *segment) setBacked(backed bool) {
	if s.backed == backed {
		return
	}
	s.backed = backed
	for _, c := range s.pool.accounts() {
		sign := int64(1)
		if backed {
			c.counters.DeviceAllocs++
		} else {
			c.counters.DeviceFrees++
			sign = -1
		}
		c.mapped.change(s.kind, sign)
		c.reserved.change(s.kind, device.Size(sign)*s.Size)
	}
	a := s.pool.alloc
	if a.highWater = max(a.highWater, a.reserved.All.Current); !backed {
		a.unmaps++
		a.events.keep(s.event(trace.SegmentFree))
	} else {
		a.events.keep(s.event(trace.SegmentAlloc))
	}
}

package alloc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/ordered"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/stats"
	"github.com/segalloc/segalloc/device"
)

// account is the memory of one pool, or of all pools, and the limit on it. The allocator's lock guards it.
type account struct {
	heaps    ordered.Set[*heap]
	limit    device.Size // It is 0 if there is no limit.
	promised device.Size // These bytes are being mapped, and do not count as reserved yet.
	mapping  int         // This many misses are mapping or announcing segments, which are in no heap yet.

	counters      Counters
	segmentCount  stats.Readings
	reservedBytes stats.Readings
	totals        *stats.Totals // It has the statistics that hits change.
}

// accounts returns the two that count the pool's memory.
func (p *Pool) accounts() [2]*account { return [2]*account{&p.account, &p.alloc.account} }

// count changes the counters of the pool and of its allocator.
func (p *Pool) count(change func(*Counters)) {
	p.alloc.lock()
	defer p.alloc.unlock()
	for _, c := range p.accounts() {
		change(&c.counters)
	}
}

func (c *account) reserved() device.Size {
	return device.Size(c.reservedBytes[stats.BothPools].Current)
}

// ceiling returns the limit, or [sizes.Unlimited].
func (c *account) ceiling() device.Size {
	if c.limit == 0 {
		return sizes.Unlimited
	}
	return min(c.limit, sizes.Unlimited)
}

// ceiling returns the lower of the allocator's limit and its memory fraction, or [sizes.Unlimited].
func (a *Allocator) ceiling() device.Size {
	a.mu.AssertHeld()
	fraction := a.tuning.Load().Fraction
	if fraction == 1 {
		return a.account.ceiling()
	}
	// The result is at least one byte, because a limit of 0 would be reported as none.
	return min(a.account.ceiling(), max(device.Size(fraction*float64(a.info.Capacity)), 1))
}

// room returns what is left under the pool's own limit, and under the allocator's.
func (p *Pool) room() (own, shared device.Size) {
	return p.ceiling() - p.reserved(), p.alloc.ceiling() - p.alloc.reserved()
}

// errPromised means that there is room under the limits, and that other goroutines are mapping segments in it.
var errPromised = errors.New("the room under the limit is promised to others")

// promise sets bytes aside under the limits, so that the driver can be called without the lock.
func (p *Pool) promise(size device.Size) error {
	own, shared := p.room()
	switch {
	case size > min(own, shared):
		return ErrOutOfMemory
	case size > min(own-p.promised, shared-p.alloc.promised):
		return errPromised
	}
	p.addPromised(size)
	return nil
}

func (p *Pool) addPromised(size device.Size) {
	for _, c := range p.accounts() {
		c.promised += size
	}
}

// SetLimit changes the cap on reserved bytes; zero removes it. Memory that is
// already reserved stays: the cap is checked when a segment is to be mapped.
func (a *Allocator) SetLimit(limit device.Size) error { return a.setLimit(&a.account, limit) }

// SetLimit is [Allocator.SetLimit] for the pool's own cap.
func (p *Pool) SetLimit(limit device.Size) error { return p.alloc.setLimit(&p.account, limit) }

func (a *Allocator) setLimit(of *account, limit device.Size) error {
	if limit < 0 {
		return fmt.Errorf("alloc: %w: limit %d is negative", ErrInvalid, limit)
	}
	return a.reconfigure(func() error {
		of.limit = limit
		return a.checkOpen()
	})
}

// outsideMemory is what contexts, libraries and other processes have taken of the device.
type outsideMemory struct {
	bytes    device.Size // This is the figure at the last look.
	reclaims int
}

// reclaimsPerLook is how many reclaims one look at the device's free memory serves. The driver's
// call takes about as long as mapping a segment, and other processes change their memory rarely.
const reclaimsPerLook = 16

// measureOutside asks the device how much memory others have taken.
func (a *Allocator) measureOutside() {
	lockrank.AssertNoneHeld()
	if a.isHost() { // Nobody can tell how much memory the host would pin.
		return
	}
	if available, err := a.dev.Available(); err == nil {
		a.lock()
		defer a.unlock()
		a.outside.bytes = max(a.info.Capacity-available-a.reserved()-a.promised, 0)
	}
}

// attainable returns the most that could be reserved.
func (a *Allocator) attainable() device.Size {
	return min(a.ceiling(), a.info.Capacity-a.outside.bytes)
}

// usage returns what the pool's policy needs to know of the device's memory.
func (p *Pool) usage() policy.Usage {
	a := p.alloc
	u := policy.Usage{
		Reserved:    a.reserved() + a.promised - a.segments.releasingBytes,
		Peak:        a.budget.Peak(a.peaks.Highest(a.totals)),
		Limit:       a.ceiling(),
		Attainable:  a.attainable(),
		DefaultPool: a.defaultPool.serial,
		Searches:    a.defaultPool.searches.Load(),
		Capturing:   a.captures > 0,
	}
	own, shared := p.room()
	u.Room = min(own, shared)
	u.Headroom = max(min(u.Attainable-u.Peak, p.ceiling()-a.peaks.Highest(p.totals)), 0)
	return u
}

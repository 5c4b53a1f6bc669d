package alloc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/pages"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// placement is the work of putting pages under one block.
type placement struct {
	*request
	unbacked *block // It holds the addresses until it is handed out.
	addr     device.Ptr
	claim    *pages.Claim[*segment]

	busy             map[*fence.Timeline]bool // These streams have not finished in the time that they were given.
	awaited          map[*fence.Timeline]int  // This counts the waits for each other stream.
	largestPage      device.Size              // Each page that a limit or the device refuses lowers this bound.
	remapped         bool                     // It has unmapped a page that was in the way.
	nothingToRelease bool                     // Nothing is left to release for the sake of the budget.
	last             arrival                  // This is the last step, if that has mapped a page and has not been completed.
	// aliasesLeft ends the race against hits that take each page while it is being mapped a second time.
	aliasesLeft int
}

// arrival is a step that maps a page, and its mapping, which is in transit.
type arrival struct {
	pages.Step[*segment]
	mapping *mapping
}

// complete puts the mapping in its heap, or forgets it if the driver has not made it. The caller holds the allocator's lock and those of the pool's ranges.
func (v arrival) complete() {
	v.ReleaseSource()
	if seg := v.mapping.Data; seg != nil {
		v.mapping.Arrive()
		seg.heap.attach(seg)
	} else {
		v.mapping.Remove()
	}
}

// place sets addresses aside, puts pages under them, and passes the block to commit, under the
// allocator's lock and the heap's. If anything fails, the addresses are free again, and the pages are idle.
func (r *request) place(size device.Size, locate locator, commit func(*block) error) error {
	var p *placement
	var err error
	r.heap.updateSegments(func() { p, err = r.beginPlacement(size, locate) })
	if err != nil {
		return err
	}
	defer p.abandon()
	if err := p.back(); err != nil {
		return err
	}
	return p.commit(commit)
}

// beginPlacement is called under the allocator's lock and the heap's.
func (r *request) beginPlacement(size device.Size, locate locator) (*placement, error) {
	in := r.heap.paged
	if in == nil {
		return nil, errNoPages
	}
	hole, addr := locate(in, size)
	if hole == nil {
		return nil, errNoPages
	}
	b := in.blocks.TakeAt(hole, addr, size)
	b.Data.unbacked = true
	return &placement{
		request: r, unbacked: b, addr: addr, claim: in.table.NewClaim(addr, endOf(b)),
		busy: map[*fence.Timeline]bool{}, awaited: map[*fence.Timeline]int{},
		largestPage: sizes.Unlimited, aliasesLeft: 2 * int(size/pages.Unit+2),
	}, nil
}

func (p *placement) commit(f func(*block) error) (err error) {
	p.heap.updateSegments(func() {
		if err = p.checkMayPage(); err == nil {
			err = f(p.unbacked)
		}
		p.alloc.listChanges(p.heap)
		p.alloc.recordGrowth()
		if in := p.heap.paged; p.remapped {
			p.alloc.budget.Remapped(in.sinceRemap)
			in.sinceRemap = 0
		}
		if err == nil {
			p.unbacked.Data.unbacked = false
			p.unbacked = nil
			p.heap.takeEffects(&p.placed)
		}
	})
	return err
}

// abandon undoes a placement that has not been committed, also when a subscriber has panicked.
func (p *placement) abandon() {
	if p.unbacked == nil {
		return
	}
	h := p.heap
	p.underRangeLocks(func() {
		p.claim.Abandon(h.stream.timeline.Now())
		p.unbacked.Data.unbacked = false
		h.paged.blocks.Coalesce(p.unbacked)
	})
}

// underRangeLocks calls f under the allocator's lock and those of the pool's ranges. First it puts the last step's new
// mapping in service. That must share a critical section with the next step, or another miss could take the new page.
func (p *placement) underRangeLocks(f func()) {
	p.alloc.lock()
	defer p.alloc.unlock()
	p.pool.lockRanges()
	defer p.pool.unlockRanges()
	if p.last.mapping != nil {
		p.last.complete()
		p.last = arrival{}
	}
	f()
}

// back takes the steps of the claim.
func (p *placement) back() error {
	if !p.couldBack() {
		return ErrOutOfMemory
	}
	for {
		step, err := p.next()
		switch {
		case errors.Is(err, errOverBudget):
			p.releaseFor(step.Size)
			continue
		case err != nil:
		case step.Action == pages.Done:
			return nil
		case step.Action == pages.Await:
			p.awaitOwner(step)
		case step.Action == pages.Unmap:
			err = p.unmapObstacle(step)
		case step.Action == pages.AwaitTransit:
			err = p.awaitTransit(step.Mapping)
		default:
			err = p.mapPage(p.last)
		}
		switch {
		case err == nil:
		case step.Action == pages.Create && step.Size > pages.Unit && errors.Is(err, ErrOutOfMemory):
			p.largestPage = step.Size / 2
		case step.Action == pages.Alias:
			// Every later miss would choose the same page, so one that the driver will not map again must not fail the request.
			p.alloc.config.log.Warn("a page could not be mapped again", "pool", p.pool.name, "error", err)
			p.aliasesLeft = 0
		default:
			return err
		}
	}
}

// couldBack reports whether the block could get its pages if all idle memory were released. If not, to map any would be in vain.
func (p *placement) couldBack() bool {
	a := p.alloc
	if p.lastResort {
		a.measureOutside()
	}
	a.lock()
	defer a.unlock()
	a.syncIdle()
	u := p.pool.usage()
	p.heap.lock()
	defer p.heap.unlock()
	needed := p.claim.NotInUse()
	if p.lastResort {
		p.leastSegment = needed
		u.Room = min(u.Room, u.Attainable-a.reserved())
	}
	return needed <= max(u.Room, 0)+a.idle.surplus.Bytes()
}

// errOverBudget means that idle memory should be released before the step's page is made.
var errOverBudget = errors.New("over budget")

// next returns the claim's next step. If that maps a page, its memory has been promised and its mapping is in transit.
func (p *placement) next() (step pages.Step[*segment], err error) {
	p.underRangeLocks(func() {
		if err = p.checkMayPage(); err != nil {
			return
		}
		usage := p.pool.usage()
		step = p.claim.Next(p.rules(usage))
		switch {
		case step.Action == pages.Alias:
			p.aliasesLeft--
		case step.Action != pages.Create:
			return
		case !p.nothingToRelease && usage.Reserved+step.Size > p.pool.traits.Paging.Ceiling(p.alloc.budget, usage):
			err = errOverBudget
		default:
			err = p.pool.promise(step.Size)
		}
		if err == nil {
			p.last = arrival{step, p.heap.paged.table.Begin(step)}
		}
	})
	return step, err
}

// rules is called under the locks of the pool's ranges.
func (p *placement) rules(usage policy.Usage) pages.Rules[*segment] {
	pool, paging := p.pool, p.pool.traits.Paging
	pool.surveyRanges()
	rules := pages.Rules[*segment]{
		PageSize: min(paging.PageSize(usage, p.rounded.Size, pool.ranges), p.largestPage), LastPage: sizes.Unlimited,
		Growth: paging.Growth(p.alloc.budget, usage), Exact: p.lastResort || p.largestPage != sizes.Unlimited, Busy: p.busy,
	}
	if p.nothingToRelease {
		rules.LastPage = paging.LastPage(usage, pool.ranges)
	}
	for _, h := range pool.pagedHeaps {
		rules.Tables = append(rules.Tables, h.paged.table)
	}
	if p.aliasesLeft <= 0 {
		rules.Growth = sizes.Unlimited
	}
	return rules
}

// mapPage makes the driver call of a step that is Alias or Create, and announces the new segment.
func (p *placement) mapPage(step arrival) error {
	a := p.alloc
	lockrank.AssertNoneHeld()
	var err error
	if step.Action == pages.Alias {
		err = a.aliaser.Alias(step.Addr, step.Mapping.Addr())
	} else {
		err = a.aliaser.MapAt(step.Addr, step.Size)
	}

	a.lock()
	if step.Action == pages.Create {
		p.pool.addPromised(-step.Size)
	}
	if err != nil {
		a.unlock()
		return fmt.Errorf("alloc: mapping a page of %v: %w", step.Size, err)
	}
	seg := p.heap.newSegment(step.Addr, step.Size, sizes.Large, p.meta.Stack())
	seg.mapping, seg.addressesFromRange = step.mapping, true
	step.mapping.Data = seg
	n := a.admitSegment(seg)
	a.unlock()
	a.publish(n)
	return nil
}

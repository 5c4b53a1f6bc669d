package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/lockrank"
	"github.com/segalloc/segalloc/alloc/internal/pages"
	"github.com/segalloc/segalloc/alloc/internal/policy"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
)

// This file is step 2 of a miss in a heap that uses pages. It sets a block's addresses aside, and takes the steps of a claim until they all have pages.

// The ways in which a placement ends, besides success, a lack of room and an error of the request's.
var (
	errNoRange = errors.New("the heap has no range with room for the block")
	errBlocked = errors.New("a mapping that cannot be unmapped yet is in the way")
)

// placement is the work of putting pages under one block.
type placement struct {
	*request
	unbacked *block // It holds the addresses until it is handed out.
	addr     device.Ptr
	claim    *pages.Claim[*segment]

	busy        map[*fence.Timeline]bool // These streams have not finished in the time that they were given.
	awaited     map[*fence.Timeline]int  // This counts the waits for each other stream.
	largestPage device.Size              // Each page that a limit or the device refuses lowers this bound.
	remapped    bool                     // It has unmapped a page that was in the way.
	released    bool                     // Nothing is left to release for the sake of the budget.
	last        arrival                  // This is the last step, if that has mapped a page and has not been completed.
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
	v.End()
	if seg := v.mapping.Data; seg != nil {
		v.mapping.Arrive()
		seg.heap.attach(seg)
	} else {
		v.mapping.Remove()
	}
}

// locator picks the addresses for a block in a range: a hole, and a place in it. It returns a nil hole if there is none.
type locator func(in *pageRange, size device.Size) (hole *block, addr device.Ptr)

// lowestHole is first fit.
func lowestHole(in *pageRange, size device.Size) (*block, device.Ptr) {
	hole := in.blocks.FirstFit(size)
	if hole == nil {
		return nil, 0
	}
	return hole, hole.Addr()
}

// cheapestHole picks the hole that needs the fewest bytes beyond the pages that are in use already.
func cheapestHole(in *pageRange, size device.Size) (best *block, addr device.Ptr) {
	least := sizes.Unlimited
	for hole := in.blocks.FirstFit(size); hole != nil; hole = in.blocks.NextFit(hole, size) {
		if cost := in.table.NotInUse(hole.Addr(), hole.Addr().Add(size)); cost < least {
			best, addr, least = hole, hole.Addr(), cost
		}
	}
	return best, addr
}

// unmappedAddresses picks addresses that need no unmap, and so no wait for a stream.
func unmappedAddresses(in *pageRange, size device.Size) (*block, device.Ptr) {
	addr, room := in.table.LargestGap(in.start, in.middle())
	if room < size {
		return nil, 0
	}
	return in.holeAt(addr, size), addr
}

// placeInPages serves the request from its heap's range. The error is errNoRange if it needs a whole segment instead.
func (r *request) placeInPages() error {
	return r.inRange(func() error {
		locate := lowestHole
		if r.lastResort {
			locate = cheapestHole
		}
		err := r.place(r.rounded.Size, locate, r.handOut)
		if errors.Is(err, errBlocked) {
			err = r.place(r.rounded.Size, unmappedAddresses, r.handOut)
		}
		if errors.Is(err, errBlocked) {
			return errNoRange
		}
		return err
	})
}

// prepareForPages does what the policy wants done before a block is given pages. That may serve the request.
func (r *request) prepareForPages() (served bool, err error) {
	p := r.consult(obstacles{seeding: r.alloc.seedingWatchers()}, r.pool.traits.Paging.BeforePlacing)
	if served, err = r.completeFreesFor(p); served || err != nil || len(p.candidates) == 0 {
		return served, err
	}
	running := r.alloc.onBusyStreams(p.candidates)
	r.releaser.releaseBestEffort(slices.DeleteFunc(p.candidates, func(c candidate) bool { return slices.Contains(running, c) }))
	return false, nil
}

// inRange calls f once the heap has a range, if it can get one. Meanwhile the heap keeps the range, and Pause and Close wait.
func (r *request) inRange(f func() error) error {
	a, h := r.alloc, r.heap
	var err error
	h.updateSegments(func() {
		if err = r.checkMayPage(); err == nil {
			h.addIncoming(1)
		}
	})
	if err != nil {
		return err
	}
	defer func() {
		h.updateSegments(func() {
			h.addIncoming(-1)
			h.dropIfDone()
		})
		_ = a.freeRanges()        // EmptyCache and Close try again what fails here, and report it.
		if r.placed.heap != nil { // This comes last, because a subscriber may call Pause or Close, which wait for this function.
			r.placed.run()
		}
	}()
	h.ensureRange()
	return f()
}

// checkMayPage is called under the allocator's lock and the heap's.
func (r *request) checkMayPage() error {
	if err := r.pool.checkServes(r.stream); err != nil {
		return err
	}
	if !r.heap.mayPage() {
		return errNoRange
	}
	return nil
}

// handOut makes a block whose addresses all have pages the request's.
func (r *request) handOut(b *block) error {
	r.block = r.heap.beginLife(b, r.size, r.meta)
	r.noteTaken(r.heap, b)
	return nil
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
		return nil, errNoRange
	}
	hole, addr := locate(in, size)
	if hole == nil {
		return nil, errNoRange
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
			err = p.unmapSpare(step)
		case step.Action == pages.Settle:
			err = p.awaitTransit(step.Mapping)
		default:
			err = p.mapPage(p.last)
		}
		if errors.Is(err, ErrOutOfMemory) && step.Action == pages.Create && step.Size > pages.Unit {
			p.largestPage, err = step.Size/2, nil
		}
		if err != nil {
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
		case !p.released && usage.Reserved+step.Size > p.pool.traits.Paging.Ceiling(p.alloc.budget, usage):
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
		Unused: paging.Unused(p.alloc.budget, usage), Exact: p.lastResort || p.largestPage != sizes.Unlimited, Busy: p.busy,
	}
	if p.released {
		rules.LastPage = paging.LastPage(usage, pool.ranges)
	}
	for _, h := range pool.pagedHeaps {
		rules.Tables = append(rules.Tables, h.paged.table)
	}
	if p.aliasesLeft <= 0 {
		rules.Unused = sizes.Unlimited
	}
	return rules
}

// releaseFor releases what the policy wants released before a page of the given size is made.
func (p *placement) releaseFor(size device.Size) {
	avoid := obstacles{busy: p.busy, seeding: p.alloc.seedingWatchers()}
	makePlan := func() plan {
		return p.consult(avoid, func(m policy.Miss) policy.Plan { return p.pool.traits.Paging.BeforeNewPage(m, size) })
	}
	chosen := makePlan()
	if len(chosen.candidates) > 0 {
		chosen = p.awaitStreams(chosen, p.busy, makePlan)
	}
	before := p.releaser.retired
	p.releaser.releaseBestEffort(chosen.candidates)
	p.released = chosen.Shortfall > 0 || p.releaser.retired == before
}

// awaitOwner gives another stream as long as an idle one takes to finish with a page. It waits longer only if memory is scarce.
func (p *placement) awaitOwner(step pages.Step[*segment]) {
	a := p.alloc
	running := a.onBusyStreams([]candidate{{since: step.Since}})
	if len(running) > 0 && a.fullness() >= scarce {
		a.awaitPoint(step.Since)
	}
	// A stream that uses its pages again after each wait would keep the request waiting for ever.
	owner := step.Since.Timeline()
	if p.awaited[owner]++; !step.Since.Passed() || p.awaited[owner] > mostReplans {
		p.busy[owner] = true
	}
}

// awaitPoint waits for a point in order to save memory.
func (a *Allocator) awaitPoint(point fence.Point) {
	if !point.Passed() && !point.Unknowable() {
		a.waitToSaveMemory(func(ctx context.Context) wait.Blockers { return wait.Until(ctx, point.Poll) })
	}
}

// unmapSpare removes an alias that is in the way, once the request's own stream has finished with it.
func (p *placement) unmapSpare(step pages.Step[*segment]) error {
	a := p.alloc
	if !step.Since.Passed() && p.busy[step.Since.Timeline()] {
		return errBlocked
	}
	if a.awaitPoint(step.Since); !step.Since.Passed() {
		p.busy[step.Since.Timeline()] = true // The next step may find a smaller page that does without the unmap.
		return nil
	}
	a.lock()
	retired := a.retireSpare(step.Mapping)
	p.remapped = true
	a.unlock()
	a.withdrawAll(retired)
	return nil
}

// awaitTransit waits for a mapping that another goroutine is making, or that is on its way out.
func (p *placement) awaitTransit(m *mapping) error {
	a, h := p.alloc, p.heap
	settled := false
	a.waitToSaveMemory(func(ctx context.Context) wait.Blockers {
		return wait.Until(ctx, func(found *wait.Blockers) {
			var leaving []*segment
			h.updateSegments(func() {
				settled = h.paged.table.At(m.Addr()) != m || m.Settled()
				if m.Data != nil && a.isRetired(m.Data) {
					leaving = append(leaving, m.Data)
				}
			})
			a.retryUnmaps(leaving, found)
			found.Waiting = !settled && found.Failure == nil
		})
	})
	if !settled {
		return errBlocked
	}
	return nil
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
	seg.mapping, step.mapping.Data = step.mapping, seg
	n := a.admitSegment(seg)
	a.unlock()
	a.publish(n)
	return nil
}

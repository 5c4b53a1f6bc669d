package hooks

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/snapshot"
)

// Work is something that a target does with registered memory.
type Work interface {
	// Ended reports, without waiting, whether the work no longer needs its registrations.
	// It is called under the target's lock. Work that has failed should say no, so that its spans stay until the abort.
	Ended() bool
}

// Use returns the handle of one registration that holds all of a live block, for work that is about to begin.
// If the block's pool is not one that the target takes, Use registers the block's segments now. If the block
// spans pages, a [SpanTarget] gets a span, and for any other target the error matches [alloc.ErrSpans].
//
// No span that overlaps the block is deregistered before the work has ended, because the target's library may choose any of them.
// To keep the block itself from being reused is the caller's job; see [alloc.Hold].
func (g Guard) Use(b alloc.Block, w Work) (Handle, error) {
	if err := g.Sync(); err != nil || b.Size() == 0 {
		return 0, err
	}
	at := g.at
	if !at.registers(b) {
		return 0, fmt.Errorf("hooks: %w: %v is not in the device's memory", alloc.ErrInvalid, b)
	}
	_ = at.drain(at.spans.overdueUnder(b), drainTimeout) // A span that stays can still be used.
	if err := at.Err(); err != nil {
		return 0, err
	}
	handle, err := at.cover(b)
	if err != nil {
		return 0, err
	}
	at.spans.addWork(b, w)
	return handle, nil
}

func (at *Attachment) registers(b alloc.Block) bool {
	return friend.Of(at.hooks.alloc).OnDevice(b) && !at.hooks.lockstep || at.watch.Takes(b)
}

// cover finds or makes a registration that holds a block. It needs the target's lock.
func (at *Attachment) cover(b alloc.Block) (Handle, error) {
	a := at.hooks.alloc
	sole, err := a.SegmentOf(b)
	switch {
	case err == nil:
		return at.handleOf(sole, b)
	case !errors.Is(err, alloc.ErrSpans) || !at.takesSpans:
		return 0, err
	}
	if s := at.spans.holding(b); s != nil {
		return s.handle, nil
	}
	segments, err := a.SegmentsOf(b)
	for i := 0; i < len(segments) && err == nil; i++ {
		_, err = at.handleOf(segments[i], b)
	}
	if err != nil {
		return 0, err
	}
	return at.registerSpan(segments)
}

// handleOf returns the handle of a segment under a block, and registers the segment if need be. It needs the target's lock.
func (at *Attachment) handleOf(seg alloc.Segment, b alloc.Block) (Handle, error) {
	if r, found := at.registrationOf(seg.ID); found {
		return r.handle, nil
	}
	if err := at.watch.Demand(b); err != nil {
		return 0, err
	}
	at.registerOffers()
	r, found := at.registrationOf(seg.ID)
	if !found {
		return 0, cmp.Or(at.Err(), fmt.Errorf("hooks: %v was withdrawn before it could be registered: %w", seg, alloc.ErrPaused))
	}
	return r.handle, nil
}

// graphWork is work that a graph holds, and that may run again for as long as the graph lives.
type graphWork struct{ graph *alloc.Graph }

func (w graphWork) Ended() bool { return w.graph.Closed() }

func (g Guard) useInGraph(b alloc.Block, graph *alloc.Graph) error {
	at := g.at
	if !at.registers(b) {
		return at.Captured(b)
	}
	for kept := false; !kept; {
		if err := g.Sync(); err != nil {
			return err
		}
		if _, err := at.cover(b); err != nil {
			return err
		}
		var err error
		if kept, err = at.keepSpans(b, graph); err != nil {
			return err
		}
	}
	at.spans.addWork(b, graphWork{graph})
	return at.Captured(b)
}

// keepSpans has the allocator keep the pages of the spans under a block for as long as a graph lives. If one
// of those pages is on its way out already, it deregisters that page's spans instead, and reports false.
func (at *Attachment) keepSpans(b alloc.Block, graph *alloc.Graph) (bool, error) {
	var needed []snapshot.SegmentID
	for s := range at.spans.under(b) {
		for _, seg := range s.segments {
			needed = append(needed, seg.ID)
		}
	}
	retired := at.watch.KeepFor(graph, needed)
	if retired == 0 {
		return true, nil
	}
	r, _ := at.registrationOf(retired) // A span's segments stay registered for as long as the span.
	if err := at.drain(at.spans.over(alloc.Segment(r.lease.Segment())), at.hooks.alloc.Timeout()); err != nil {
		return false, fmt.Errorf("hooks: %w: earlier work on the pages around %v has not ended: %w", alloc.ErrBusy, b, err)
	}
	return false, nil
}

package hooks

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
	"github.com/segalloc/segalloc/snapshot"
)

// Use is the way to give a target work on a live block. It waits for the work that has been enqueued on the stream after, where nil is
// the default stream, so that the block has its contents and no earlier kernel still touches it. It then takes the target's lock,
// makes sure that the block is registered, and calls start with the handle of a registration that holds all of the block.
//
// The work that start begins may outlast the call. Call done once it has ended, from any goroutine. Until then the block's
// memory is not reused, deregistered or unmapped, even if the block is freed. After an error, done does nothing.
//
// No call to Register or Deregister overlaps start, so start may read what those methods write. Like them, it must
// not take the target's lock again. A ctx without a deadline gets the allocator's timeout. [Guard.Use] lists the blocks that are refused.
func (at *Attachment) Use(ctx context.Context, b alloc.Block, after *alloc.Stream, start func(Handle) error) (done func(), err error) {
	ctx, cancel := poll.Bounded(ctx, at.hooks.alloc.Timeout())
	defer cancel()
	after, err = at.hooks.alloc.Resolve(after)
	if err == nil {
		err = after.Synchronize(ctx)
	}
	if err != nil {
		return func() {}, at.named(err)
	}
	g, err := at.Lock(ctx)
	if err != nil {
		return func() {}, err
	}
	defer g.Unlock()
	handle, end, err := g.Use(b)
	if err != nil {
		return end, err
	}
	started := false
	defer func() {
		if !started { // That is after an error, or a panic.
			end()
		}
	}()
	err = start(handle)
	started = err == nil
	return end, err
}

// Use is the middle step of [Attachment.Use], for work on several blocks, or for work that is ordered on a stream. It waits for no stream.
// It returns the handle of one registration that holds all of a live block, and a function to call once the work on the block has ended.
//
// If the block's pool is not one that the target takes, Use registers the block's segments now. Pinned host memory is refused.
// A block that is older than the target may span pages. A [SpanTarget] then gets a span, and for any other target the error matches
// [alloc.ErrSpans]. For an empty block the handle is 0.
func (g Guard) Use(b alloc.Block) (h Handle, done func(), err error) {
	if err := g.Sync(); err != nil {
		return 0, func() {}, err
	}
	u := &use{at: g.at, hold: alloc.NewHold(g.at.name, nil)}
	g.at.mu.Lock()
	g.at.uses[u] = struct{}{}
	g.at.mu.Unlock()
	err = g.at.hooks.alloc.Hold(b, u.hold)
	if err == nil {
		h, err = g.useFor(b, u)
	}
	if err != nil {
		u.end()
	}
	return h, u.end, err
}

// work is something that a target does with registered memory.
type work interface {
	// Ended reports, without waiting, whether the work no longer needs its registrations.
	// It is called under the target's lock. Work that has failed should say no, so that its spans stay until the abort.
	Ended() bool
}

// use is the work on one block, from [Guard.Use] until its caller says that the work has ended.
type use struct {
	at   *Attachment
	hold *alloc.Hold
}

func (u *use) Ended() bool {
	u.at.mu.Lock()
	defer u.at.mu.Unlock()
	_, unfinished := u.at.uses[u]
	return !unfinished
}

func (u *use) end() {
	u.at.mu.Lock()
	delete(u.at.uses, u)
	u.at.mu.Unlock()
	u.hold.Release()
}

func (at *Attachment) unfinishedUses() int {
	at.mu.Lock()
	defer at.mu.Unlock()
	return len(at.uses)
}

// taintUses keeps the blocks of unfinished work from being reused, since nothing says that an aborted target has stopped writing to them.
func (at *Attachment) taintUses() {
	at.mu.Lock()
	defer at.mu.Unlock()
	for u := range at.uses {
		u.hold.Taint()
	}
}

// useFor returns the handle of one registration that holds a block. The caller keeps the block itself from being reused.
// No span that overlaps the block is deregistered before the work has ended, because the target's library may choose any of them.
func (g Guard) useFor(b alloc.Block, w work) (Handle, error) {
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
		return at.watch.Captured(b)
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
	return at.watch.Captured(b)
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

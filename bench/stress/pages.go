package stress

import (
	"errors"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// churnPages keeps a large block of the paged pool, and passes one of another size through it.
// The holes that this leaves turn the pool to pages, and have it map idle ones elsewhere.
func (w *worker) churnPages() error {
	k, s := w.rank, w.anyStream()
	brief, err := w.filled(k.paged, w.largeSize(), s)
	if err != nil {
		return err
	}
	kept, err := w.filled(k.paged, w.largeSize(), s)
	if err == nil {
		w.tolerate(w.checkSegments(kept))
		w.keep(kept)
	}
	return errors.Join(err, w.readAndFree(brief, s))
}

// checkSegments compares the segments that the allocator lists under b with the mappings that the monitor has seen.
func (v *verifier) checkSegments(b *block) error {
	k := v.rank
	listed, err := k.mem.SegmentsOf(b.Block)
	if err != nil {
		return err
	}
	if !slices.EqualFunc(listed, b.mappings, func(seg alloc.Segment, m *monitor.Mapping) bool {
		start, size := m.Range()
		return seg.Addr == start && seg.Size == size
	}) {
		k.violation("%s: SegmentsOf %v returns %v, and it lies on %v", k.name, b, listed, b.mappings)
	}
	if _, err := k.mem.SegmentOf(b.Block); errors.Is(err, alloc.ErrSpans) != b.spans() {
		k.violation("%s: SegmentOf %v returns %v, and it lies on %v", k.name, b, err, b.mappings)
	}
	return nil
}

// attachToPages attaches a target to a pool in which blocks span. It must register every page, and cover none of those blocks.
func (r *targetDriver) attachToPages() error {
	k := r.rank
	isPaged := func(p pool) bool { return p == k.paged }
	s, err := r.newStream()
	if err != nil {
		return err
	}
	defer r.closeStream(s)
	own, err := r.spanningBlock(3*device.MiB, s.Stream)
	if err != nil {
		return err
	}
	defer r.free(own)
	spanning := slices.DeleteFunc(k.model.live(), func(b *block) bool { return !isPaged(b.pool) || !b.spans() })
	t, err := r.attach(k.hooks.WithPools(k.paged.Pool), func() {})
	if err != nil {
		return err
	}
	defer r.close(t)
	for _, b := range spanning {
		if t.Covers(b.Block) && !b.freed.Load() {
			k.violation("%s: %q is said to cover %v, which spans", k.name, t.Name(), b)
		}
	}
	return r.check(t, seedRule, isPaged)
}

// largeShape has buffers that are likely to span. It has no reduction, which is slow on the CPU.
func (d *groupDriver) largeShape() shape {
	return shape{
		kind:  pick(d.actor, []comm.Kind{comm.AllGather, comm.Broadcast, comm.AllToAll}),
		share: 3 * device.MiB, root: d.random.IntN(len(d.members)),
	}
}

// prepareSpans returns nil, and counts a failure, unless it gets buffers that all span.
func (d *groupDriver) prepareSpans(sh shape) []part {
	d.begin("preparing buffers that span")
	parts, err := d.prepare(sh, (*groupRank).spanningBuffer)
	if !d.tolerate(err) {
		d.count(collectiveOnSpan, err)
	}
	return parts
}

func (s *groupRank) spanningBuffer(size device.Size) (*block, error) {
	return s.spanningBlock(size, s.stream.Stream)
}

// spanningBlock grows a block, since that puts it in pages even on a stream that still has whole segments.
func (v *verifier) spanningBlock(size device.Size, s *alloc.Stream) (*block, error) {
	b, err := v.rank.alloc(v.rank.paged, 2*device.MiB, s)
	if err != nil {
		return nil, err
	}
	if b, err = v.resized(b, size); err == nil && !b.spans() {
		err = errNotNow
	}
	if err == nil {
		err = v.fill(b, s)
	}
	if err != nil {
		v.free(b)
		return nil, err
	}
	return b, nil
}

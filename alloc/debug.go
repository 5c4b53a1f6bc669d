package alloc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const (
	leastGuard device.Size = 512
	mostGuard              = 4 * device.KiB
	guardByte              = 0xa5
	poisonByte             = 0xff // a NaN in every floating-point type

	// The quarantine always keeps the last block, whatever its size.
	quarantineBlocks = 1024
	quarantineBytes  = 256 * device.MiB

	readChunk   = 4 * device.MiB
	mostReports = 100
	drainTries  = 5
)

// debugger is debug mode. A freed block is pending until the work on it has ended;
// then its guard is read and it is poisoned; then it sits in quarantine; then the
// poison is read, and it returns to the cache. So no work is under way on memory in
// the cache, and the debugger can use one stream of its own for everything. The
// exception is what was freed while its pool had graphs or was pausing.
//
// Its methods accept nil, and take their own locks unless they say otherwise.
type debugger struct {
	alloc     *Allocator
	unchecked sync.Map // of *heap to the epoch of its last free that went straight to the cache

	mu          sync.Mutex // taken before any other lock, and held round driver calls
	stream      device.Stream
	settling    []*suspect // oldest first
	quarantine  []*suspect
	quarantined device.Size
	reports     []error     // not yet returned
	leaks       []BlockInfo // likewise
}

// suspect is a block to check.
type suspect struct {
	BlockInfo
	block   Block
	note    *note
	pool    *Pool
	pauses  uint64 // the pool's count when it was last known to have its bytes
	uses    *uses  // nil while it is live
	freedAt *trace.Stack
	verdict error // of the guard
}

// suspect needs the heap's lock.
func (n *node) suspect() *suspect {
	return &suspect{BlockInfo: n.info(), block: n.block(), note: n.note, pool: n.heap.pool, pauses: n.heap.pool.pauses}
}

// checks reports whether blocks in p get guards and poison. A graph's memory cannot:
// its blocks overlap, and are used after they are freed. It needs any lock.
func (d *debugger) checks(p *Pool) bool { return d != nil && d.alloc.info.HoldsData && !p.anchored() }

// detain keeps a revoked block pending for the debugger, which must then be given the result, unless it is nil.
func (h *heap) detain(n *node) *suspect {
	if d := h.alloc.debug; !d.checks(h.pool) {
		if d != nil && d.alloc.info.HoldsData {
			d.unchecked.Store(h, h.stream.timeline.now())
		}
		return nil
	}
	s := n.suspect()
	s.uses, s.freedAt = n.ensureUses(), n.note.freedAt()
	s.uses.inquiry = NewPin("debug mode", nil)
	s.uses.streams = append(s.uses.streams, streamUse{stream: h.stream})
	return s
}

// io runs f on the debugger's stream, and waits for it. It needs mu.
func (d *debugger) io(f func(context.Context, device.Stream) error) (err error) {
	if d.stream == nil {
		if d.stream, err = d.alloc.dev.NewStream(); err != nil {
			d.stream = nil
			return err
		}
	}
	ctx, cancel := d.alloc.bounded(context.Background())
	defer cancel()
	return errors.Join(f(ctx, d.stream), d.drain())
}

// drain waits for the debugger's stream. Its callers go on to let the memory be
// reused or unmapped, so a wait that fails is made again. It needs mu.
func (d *debugger) drain() (err error) {
	ctx, cancel := d.alloc.bounded(context.Background())
	defer cancel()
	for range drainTries {
		if err = d.stream.Synchronize(ctx); err == nil {
			break
		}
	}
	return err
}

// fill needs mu.
func (d *debugger) fill(p device.Ptr, value byte, n device.Size) error {
	return d.io(func(_ context.Context, s device.Stream) error { return s.Fill(p, value, n) })
}

// live lists the live blocks of the chosen pools. It needs mu, which keeps them from being reused.
func (d *debugger) live(chosen poolFilter) (list []*suspect) {
	a := d.alloc
	a.lockAll()
	defer a.unlockAll()
	for _, seg := range a.segmentsByAge() {
		for n := seg.first; n != nil && chosen(seg.pool); n = n.next {
			if n.state == snapshot.Allocated {
				list = append(list, n.suspect())
			}
		}
	}
	return list
}

// inspect returns a report if the n bytes at offset in s are not all want. It needs mu.
func (d *debugger) inspect(s *suspect, what Corruption, offset, n device.Size, want byte) error {
	if n == 0 {
		return nil
	}
	report := &CorruptionError{What: what}
	buffer := make([]byte, min(n, readChunk))
	err := d.io(func(ctx context.Context, stream device.Stream) error {
		for end := offset + n; offset < end; offset += readChunk {
			chunk := buffer[:min(end-offset, readChunk)]
			if err := stream.Download(ctx, chunk, s.Ptr.Add(offset)); err != nil {
				return err
			}
			wrong := len(chunk) - bytes.Count(chunk, []byte{want})
			if wrong > 0 && report.Bytes == 0 {
				report.Offset = offset + device.Size(slices.IndexFunc(chunk, func(b byte) bool { return b != want }))
			}
			report.Bytes += device.Size(wrong)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("alloc: checking %v: %w", s.BlockInfo, err)
	}
	if report.Bytes == 0 {
		return nil
	}
	report.Block, report.FreedAt = s.BlockInfo, slices.Clone(s.freedAt.Frames())
	return report
}

// report keeps an error for Check. It needs mu.
func (d *debugger) report(err error) {
	if err != nil && len(d.reports) < mostReports {
		d.reports = append(d.reports, err)
	}
}

// unlock releases mu, and logs the reports made since there were so many.
func (d *debugger) unlock(since int) {
	fresh := slices.Clone(d.reports[since:])
	d.mu.Unlock()
	for _, err := range fresh {
		d.log(err)
	}
}

func (d *debugger) log(err error) { d.alloc.config.log.Error("memory check failed", "error", err) }

// advance moves the suspects on, and leaves at most keep in quarantine. It needs mu.
func (d *debugger) advance(keep int) {
	d.forgetUnchecked()
	d.settling = slices.DeleteFunc(d.settling, func(s *suspect) bool {
		if s.uses.note(new(obstacles)); !s.uses.workEnded() {
			return false
		}
		if s.pauses != s.pool.pauses || s.uses.failed() { // the bytes are gone, or a peer may write them
			s.uses.inquiry.Release()
			return true
		}
		s.verdict = d.inspect(s, Overrun, s.Size, s.note.guard, guardByte)
		d.report(s.verdict)
		if err := d.fill(s.Ptr, poisonByte, s.Size+s.note.guard); err != nil {
			d.report(fmt.Errorf("alloc: poisoning %v: %w", s.BlockInfo, err))
			s.uses.inquiry.Release()
			return true
		}
		d.quarantine, d.quarantined = append(d.quarantine, s), d.quarantined+s.Size
		return true
	})
	for len(d.quarantine) > keep || len(d.quarantine) > 1 && d.quarantined > quarantineBytes {
		s := d.quarantine[0]
		d.quarantine[0], d.quarantine, d.quarantined = nil, d.quarantine[1:], d.quarantined-s.Size
		d.report(d.inspect(s, WriteAfterFree, 0, s.Size+s.note.guard, poisonByte))
		s.uses.inquiry.Release()
	}
}

// admit takes in a block that has just been freed. If only its own stream has used
// it, it waits a while for that, so that the free itself can report an overrun.
func (d *debugger) admit(s *suspect) error {
	if u := s.uses; len(u.streams) == 1 && len(u.pins)+len(u.graphs) == 0 {
		d.alloc.patiently(func(ctx context.Context, left *obstacles) { waitOut(ctx, left, u.note) })
	}
	d.mu.Lock()
	since := len(d.reports)
	d.settling = append(d.settling, s)
	d.advance(quarantineBlocks)
	verdict := s.verdict
	d.unlock(since)
	return verdict
}

// flush empties the quarantine.
func (d *debugger) flush() { d.exclusively(func() {}) }

// exclusively empties the quarantine, and runs f while the debugger touches no memory.
func (d *debugger) exclusively(f func()) {
	if d == nil {
		f()
		return
	}
	d.mu.Lock()
	defer d.unlock(len(d.reports))
	d.advance(0)
	f()
}

// takeReports returns what has been found since the last call.
func (d *debugger) takeReports() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	reports := d.reports
	if len(d.leaks) > 0 {
		reports = append(reports, &LeakError{d.leaks})
	}
	d.reports, d.leaks = nil, nil
	return errors.Join(reports...)
}

// noteLeaks reports the blocks that are live. Those of pinned host memory join the device's, in one error.
func (d *debugger) noteLeaks() {
	var leaks []BlockInfo
	d.exclusively(func() {
		for _, s := range d.live(everyPool) {
			leaks = append(leaks, s.BlockInfo)
		}
	})
	if len(leaks) == 0 {
		return
	}
	root := d.alloc.root().debug
	root.mu.Lock()
	root.leaks = append(root.leaks, leaks...)
	root.mu.Unlock()
	d.log(&LeakError{leaks})
}

func (d *debugger) close() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stream == nil {
		return nil
	}
	err := unlessFault(d.stream.Close())
	if err == nil {
		d.stream = nil
	}
	return err
}

// Check waits for the work on all streams, and reads every guard and all the
// poison. It returns a [*CorruptionError] for each fault, up to 100,
// that has been found since the last Check, also one that Free has returned.
// Outside debug mode it is an error.
func (a *Allocator) Check() error {
	if a.unmade() || a.debug == nil {
		return fmt.Errorf("alloc: %w: Check needs debug mode", ErrInvalid)
	}
	if err := a.checkOpen(); err != nil {
		return err
	}
	ctx, cancel := a.bounded(context.Background())
	defer cancel()
	err := awaitUses(ctx, usesUpToNow(a.allStreams()...))
	for _, d := range []*debugger{a.debug, a.host.debug} {
		d.checkLive()
		err = errors.Join(err, d.takeReports())
	}
	return err
}

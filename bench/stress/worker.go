package stress

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

const maxHeld = 12 // blocks that a worker keeps from one step to the next

// worker allocates, fills, verifies and frees.
type worker struct {
	verifier
	streams [2]stream
	held    []*block    // filled, each on one of the streams
	stale   alloc.Block // freed a while ago
}

// handoff is a block that one worker gives another.
type handoff struct {
	*block
	ready device.Event // behind the work on it
}

// work leaves the blocks that it holds at the end for the audit.
func (k *rank) work(ctx context.Context, a *actor, onDefault bool) {
	w := &worker{verifier: verifier{actor: a, rank: k}}
	defer w.retire()
	for i := range w.streams {
		var err error
		if w.streams[i].Stream = k.mem.DefaultStream(); i > 0 || !onDefault {
			if w.streams[i], err = w.newStream(); err != nil {
				return
			}
		}
	}
	choices := []choice{
		{reuse, 400, w.replace}, {crossStream, 150, w.crossStream}, {crossGoroutine, 100, w.swap},
		{pin, 40, func() error { return w.pin(false) }}, {failedHold, 2, func() error { return w.pin(true) }},
		{upload, 20, w.upload}, {uploadPinned, 60, w.uploadPinned}, {borrow, 3, w.borrow}, {scope, 40, w.scope},
		{staleFree, 100, w.burst}, {racingFrees, 20, w.raceFrees},
		{renewStream, 3, w.renewStream}, {renewPool, 3, w.renewPool}, {capture, 5, w.capture},
		{churnPages, 80, w.churnPages}, {resize, 20, w.resize},
	}
	for ctx.Err() == nil {
		if k.resumeNeedsMemory.Load() {
			w.begin("making room")
			w.freeHeldBlocks(0)
			w.verifyReadbacks(0)
			time.Sleep(time.Millisecond)
			continue
		}
		w.choose(choices)
		w.verifyReadbacks(w.random.IntN(2 * maxReadbacks))
	}
}

func (w *worker) retire() {
	w.begin("stopping")
	w.verifyReadbacks(0)
	for _, s := range w.streams {
		w.closeStream(s)
	}
}

// anyStream returns one of the worker's streams, and now and then delays its work first.
func (w *worker) anyStream() *alloc.Stream {
	s := pick(w.actor, w.streams[:]).Stream
	if w.oneIn(16) {
		w.lag(s)
	}
	return s
}

func (w *worker) otherThan(s *alloc.Stream) *alloc.Stream {
	if s == w.streams[0].Stream {
		return w.streams[1].Stream
	}
	return w.streams[0].Stream
}

// fresh returns a new block that is being filled. When memory is short, the worker lets some go.
func (w *worker) fresh() (*block, error) {
	b, err := w.filled(w.anyPool(), w.anySize(), w.anyStream())
	if errors.Is(err, alloc.ErrOutOfMemory) {
		w.freeHeldBlocks(len(w.held) / 2)
	}
	return b, err
}

// some returns a block that the worker held, or else a fresh one.
func (w *worker) some() (*block, error) {
	if len(w.held) < maxHeld/2 {
		return w.fresh()
	}
	return w.takeHeld(), nil
}

func (w *worker) takeHeld() *block {
	i := w.random.IntN(len(w.held))
	b := w.held[i]
	w.held = slices.Delete(w.held, i, i+1)
	return b
}

func (w *worker) keep(b *block) {
	w.freeHeldBlocks(maxHeld - 1)
	w.held = append(w.held, b)
}

// freeHeldBlocks reads back and frees all but so many of the held blocks.
func (w *worker) freeHeldBlocks(leave int) {
	for len(w.held) > leave {
		b := w.takeHeld()
		w.tolerate(w.readAndFree(b, b.stream))
	}
}

func (w *worker) readAndFree(b *block, s *alloc.Stream) error {
	defer w.free(b)
	w.stale = b.Block
	return w.read(b, s)
}

// overwrite fills a new block like one that has just been freed. It would take that one's place if it could.
func (w *worker) overwrite(old *block) error {
	p := old.pool
	if !slices.Contains(w.rank.pools, p) { // it may have closed
		p = w.rank.defaultPool
	}
	b, err := w.filled(p, old.Size(), old.stream)
	if err == nil {
		w.keep(b)
	}
	return err
}

// replace frees a block while its stream has yet to read it, and fills another there.
func (w *worker) replace() error {
	b, err := w.some()
	if err != nil {
		return err
	}
	return errors.Join(w.readAndFree(b, b.stream), w.overwrite(b))
}

// crossStream frees a block while another stream has yet to write or read it.
func (w *worker) crossStream() error {
	b, err := w.some()
	if err != nil {
		return err
	}
	other := w.otherThan(b.stream)
	if w.oneIn(4) {
		w.lag(other)
	}
	err = w.order(b.stream, other)
	switch {
	case err != nil:
	case !b.pool.pausable: // as a kernel would, with no other call to say so
		if err = w.rank.mem.RecordStream(b.Block, other); err == nil {
			err = other.Raw().Fill(b.Ptr(), b.tag, b.Size())
		}
	case w.oneIn(2):
		err = w.fill(b, other)
		if err == nil {
			err = w.read(b, other)
		}
	default:
		err = w.read(b, other)
	}
	w.free(b)
	return errors.Join(err, w.overwrite(b))
}

// swap sends a block off to whichever worker comes next, and reads and frees one that was sent earlier.
func (w *worker) swap() (err error) {
	select {
	case p := <-w.rank.handoffs:
		s := w.anyStream()
		if err = s.Raw().Wait(p.ready); err == nil {
			err = w.read(p.block, s)
		}
		w.free(p.block)
		w.retry(p.ready.Close)
	default:
		err = errNotNow
	}
	for range 2 {
		w.tolerate(w.send())
	}
	return err
}

func (w *worker) send() error {
	if len(w.rank.handoffs) == cap(w.rank.handoffs) {
		return nil
	}
	b, err := w.some()
	if err != nil {
		return err
	}
	ready, err := w.mark(b.stream)
	if err != nil {
		w.keep(b)
		return err
	}
	select {
	case w.rank.handoffs <- handoff{b, ready}:
	default:
		w.keep(b)
		w.retry(ready.Close)
	}
	return nil
}

// renewStream closes a stream that has work and live blocks, and goes on with them on a new one.
func (w *worker) renewStream() error {
	next, err := w.newStream()
	if err != nil {
		return err
	}
	old := w.streams[1]
	w.lag(old.Stream)
	w.closeStream(old)
	w.streams[1] = next
	for _, b := range w.held {
		if b.stream == old.Stream {
			b.stream = next.Stream
		}
	}
	return nil
}

// renewPool makes a pool, and closes it with one block live and another just freed.
func (w *worker) renewPool() error {
	made, err := w.rank.newPool(alloc.PoolPolicy(pick(w.actor, policies)))
	if err != nil {
		return err
	}
	defer w.closePool(made)
	p := pool{Pool: made}
	b, err := w.filled(p, w.anySize(), w.anyStream())
	if err != nil {
		return err
	}
	w.keep(b)
	if b, err = w.filled(p, w.anySize(), w.anyStream()); err != nil {
		return err
	}
	return w.readAndFree(b, b.stream)
}

package stress

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// pin frees a block under a pin, and tries to get it again. If the work that the pin stands for fails, it never must.
func (w *worker) pin(fails bool) error {
	b, err := w.some()
	if err != nil {
		return err
	}
	p := alloc.NewHold(w.name, nil)
	if err := w.rank.mem.Hold(b.Block, p); err != nil {
		w.keep(b)
		return err
	}
	w.rank.freeHeld(w.actor, b)
	if !b.pool.IsLockstep() { // which would wait for the pin
		w.tolerate(w.overwrite(b))
	}
	if fails {
		p.Taint()
	} else {
		w.rank.model.remove(b)
		p.Release()
	}
	return w.overwrite(b)
}

// upload sends bytes that all differ there and back, so that a wrong offset shows.
func (w *worker) upload() error {
	s := w.anyStream()
	b, err := w.rank.alloc(w.anyPool(), w.size(4*window), s)
	if err != nil {
		return err
	}
	defer w.free(b)
	want, got := make([]byte, b.Size()), make([]byte, b.Size())
	for i, value := 0, uint64(0); i < len(want); i, value = i+1, value>>8 {
		if i%8 == 0 {
			value = w.random.Uint64()
		}
		want[i] = byte(value)
	}
	if err := s.Upload(b.Block, want); err != nil {
		return err
	}
	if err := s.Download(context.Background(), got, b.Block); err != nil {
		return err
	}
	w.match(b.Block, 0, got, want)
	return nil
}

// uploadPinned frees pinned host memory while a stream has yet to copy from it.
func (w *worker) uploadPinned() error {
	s, size := w.anyStream(), w.size(4*window)
	from, err := w.rank.alloc(w.rank.pinned, size, nil)
	if err != nil {
		return err
	}
	b, err := w.rank.alloc(w.anyPool(), size, s)
	if err != nil {
		w.free(from)
		return err
	}
	b.tag = w.newTag()
	if err = w.write(from, b.tag, s); err == nil {
		err = s.Copy(b.Block, from.Block)
	}
	if w.free(from); err != nil {
		w.free(b)
		return err
	}
	w.keep(b)
	return nil
}

// borrow leaves room in the lent pool, and asks the default pool for it while that may not grow.
func (w *worker) borrow() error {
	k, s := w.rank, w.anyStream()
	size := 2*device.MiB + w.size(2*device.MiB)
	b, err := w.filled(k.lent, size, s)
	if err != nil {
		return err
	}
	w.tolerate(w.readAndFree(b, s))
	if err := k.defaultPool.SetLimit(1); err != nil {
		return err
	}
	b, err = w.filled(k.defaultPool, size, s)
	if w.tolerate(k.defaultPool.SetLimit(0)); err != nil {
		return err
	}
	under, err := k.mem.SegmentsOf(b.Block)
	if w.keep(b); err == nil && under[0].Pool != k.lent.Name() {
		return errNotNow
	}
	return err
}

// scope frees several blocks at once, and keeps one.
func (w *worker) scope() (err error) {
	k, p, s := w.rank, w.anyPool(), w.anyStream()
	sc := p.NewScope(fmt.Sprint("scope ", w.random.IntN(4)))
	var blocks []*block
	for n := 0; n < 4 && err == nil; n++ {
		size := w.size(4 * window)
		got, allocErr := sc.Alloc(size, s)
		var b *block
		if b, err = k.enter(p, size, s, got, allocErr); err == nil {
			blocks = append(blocks, b)
			err = w.fill(b, s)
		}
	}
	if err == nil {
		err = w.read(blocks[1], s)
	}
	if err == nil {
		if err = sc.Keep(blocks[0].Block); err == nil {
			defer w.keep(blocks[0])
			blocks = blocks[1:]
		}
	}
	for _, b := range blocks {
		k.model.remove(b)
		b.freed.Store(true)
	}
	if err := k.unlessCheck(sc.Free()); err != nil {
		w.unexpected(err)
	}
	for _, b := range blocks {
		k.count(free, nil)
		w.refused(b.Block)
	}
	return err
}

// refused checks that a block that has been freed is of no use, whoever has its address now.
func (v *verifier) refused(b alloc.Block) {
	for call, err := range map[string]error{"Free": v.rank.mem.Free(b), "RecordStream": v.rank.mem.RecordStream(b, nil)} {
		if !errors.Is(err, alloc.ErrFreed) {
			v.violation("%s: %s of the freed %v returns %v", v.name, call, b, err)
		}
	}
}

// burst makes a run of cache hits with no work between them, and tries the stale blocks that this leaves.
func (w *worker) burst() error {
	p, s, size := w.anyPool(), w.anyStream(), w.size(4*window)
	var live []*block
	defer func() {
		for _, b := range live {
			w.free(b)
		}
	}()
	for range 16 {
		b, err := w.rank.alloc(p, size, s)
		if err != nil {
			return err
		}
		if w.stale.Size() > 0 && w.oneIn(4) {
			w.refused(w.stale)
		}
		if live = append(live, b); len(live) > w.random.IntN(3) {
			i := w.random.IntN(len(live))
			w.stale, b = live[i].Block, live[i]
			live[i], live = live[len(live)-1], live[:len(live)-1]
			if w.free(b); w.oneIn(4) {
				w.refused(w.stale)
			}
		}
	}
	return nil
}

// raceFrees has two goroutines free one block. Exactly one must succeed.
func (w *worker) raceFrees() error {
	b, err := w.some()
	if err != nil {
		return err
	}
	w.tolerate(w.read(b, b.stream))
	w.rank.model.remove(b)
	b.freed.Store(true)
	var first, second error
	var frees sync.WaitGroup
	for _, result := range []*error{&first, &second} {
		frees.Go(func() { *result = w.rank.unlessCheck(w.rank.mem.Free(b.Block)) })
	}
	frees.Wait()
	if (first == nil) == (second == nil) || !errors.Is(errors.Join(first, second), alloc.ErrFreed) {
		w.violation("%s: two frees of %v at once return %v and %v", w.name, b, first, second)
	}
	w.count(free, nil)
	return nil
}

// capture records a copy through scratch memory, frees its source, and launches it while others would take that.
func (w *worker) capture() error {
	k, s := w.rank, w.streams[1].Stream
	if !k.captureMu.TryRLock() {
		return errNotNow
	}
	defer k.captureMu.RUnlock()
	from, size := w.anyPool(), w.size(8*window)
	if w.oneIn(4) {
		from, size = k.paged, w.largeSize()
	}
	in, err := w.filled(from, size, s)
	if err != nil {
		return err
	}
	out, err := w.filled(w.anyPool(), in.Size(), s)
	if err != nil {
		w.free(in)
		return err
	}
	defer w.free(out)
	var graph *alloc.Graph // also one that has failed, and that a fault has kept from closing
	defer func() {
		k.model.remove(in)
		if graph != nil {
			w.retry(graph.Close)
		}
	}()
	if _, err = k.mem.Capture(s, nil, func(g *alloc.Graph) error {
		graph = g
		got, err := k.mem.Alloc(in.Size(), s)
		scratch, err := k.enter(pool{Pool: g.Pool()}, in.Size(), s, got, err)
		if err != nil {
			return err
		}
		defer w.free(scratch)
		return errors.Join(s.Copy(scratch.Block, in.Block), s.Copy(out.Block, scratch.Block))
	}); err != nil {
		w.free(in)
		return err
	}
	k.freeHeld(w.actor, in)
	w.tolerate(w.overwrite(in))
	w.lag(s)
	if err := graph.Launch(s); err != nil {
		return err
	}
	return w.expect(out.Block, in.tag, s)
}

package stress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	window       = 16 * device.KiB // of a large block, three of these are read back
	maxReadbacks = 8               // the most that a verifier has under way
	longestLag   = 2 * time.Millisecond
	busyWorkSize = 256 * device.MiB // a GPU fills it in about 0.1 ms
)

// verifier fills blocks of one rank with known bytes, reads them back, and compares them.
type verifier struct {
	*actor
	rank      *rank
	readbacks []readback // oldest first
}

// readback is a copy of parts of a block, which is compared once it has arrived.
type readback struct {
	of      alloc.Block
	offsets []device.Size // of the parts, which are of one size
	want    byte
	into    *block
	arrived device.Event
}

// size returns a random size from 1 to most. Each power of two is as likely as another.
func (v *verifier) size(most device.Size) device.Size {
	return device.Size(math.Pow(float64(most), v.random.Float64()))
}

// anySize returns a random size, which is mostly that of a small block.
func (v *verifier) anySize() device.Size {
	switch {
	case v.oneIn(100):
		return 8*device.MiB + v.size(8*device.MiB)
	case v.oneIn(16):
		return device.MiB/2 + device.Size(v.random.Int64N(int64(3*device.MiB)))
	}
	return v.size(512 * device.KiB)
}

// largeSize returns a random size that is large enough to go in pages.
func (v *verifier) largeSize() device.Size {
	return device.MiB + 1 + device.Size(v.random.Int64N(int64(v.size(8)*device.MiB)))
}

// anyPool returns a random pool, which is mostly the default pool.
func (v *verifier) anyPool() pool {
	if v.oneIn(3) {
		return pick(v.actor, v.rank.pools)
	}
	return v.rank.defaultPool
}

func (v *verifier) newTag() byte { return byte(1 + v.random.IntN(255)) } // fresh memory holds zeros

func (v *verifier) free(b *block) { v.rank.free(v.actor, b) }

// filled allocates a block, and enqueues filling it.
func (v *verifier) filled(p pool, size device.Size, s *alloc.Stream) (*block, error) {
	b, err := v.rank.alloc(p, size, s)
	if err != nil {
		return nil, err
	}
	if err := v.fill(b, s); err != nil {
		v.free(b)
		return nil, err
	}
	return b, nil
}

func (v *verifier) fill(b *block, s *alloc.Stream) error {
	b.tag = v.newTag()
	return s.Fill(b.Block, b.tag)
}

// lag holds a stream up, so that the work after it is still to come when its blocks are freed.
func (v *verifier) lag(s *alloc.Stream) {
	raw := s.Raw().(*monitor.Stream)
	v.tolerate(raw.Lag(v.upTo(longestLag)))
	if v.rank.busyWork != 0 {
		v.tolerate(raw.FillUntracked(v.rank.busyWork, busyWorkSize))
	}
}

// mark returns an event behind the work on s.
func (v *verifier) mark(s *alloc.Stream) (e device.Event, err error) {
	if e, err = v.rank.dev.NewEvent(); err != nil {
		return nil, err
	}
	if err = e.Record(s.Raw()); err != nil {
		v.retry(e.Close)
		return nil, err
	}
	return e, nil
}

// order has next wait for the work on first.
func (v *verifier) order(first, next *alloc.Stream) error {
	e, err := v.mark(first)
	if err != nil {
		return err
	}
	defer v.retry(e.Close)
	return next.Raw().Wait(e)
}

// wait returns once e is done.
func (v *verifier) wait(e device.Event) {
	v.retry(func() error { return poll.Until(context.Background(), e.Done) })
}

// read enqueues reading b back on s. The block may be freed at once.
func (v *verifier) read(b *block, s *alloc.Stream) error { return v.expect(b.Block, b.tag, s) }

func (v *verifier) expect(b alloc.Block, want byte, s *alloc.Stream) (err error) {
	r, part := readback{of: b, want: want, offsets: []device.Size{0}}, b.Size()
	if last := b.Size() - window; last > 2*window {
		r.offsets, part = append(r.offsets, device.Size(v.random.Int64N(int64(last))), last), window
	}
	staging := v.rank.defaultPool
	if v.can.pins {
		staging = v.rank.pinned
	}
	if r.into, err = v.rank.alloc(staging, part*device.Size(len(r.offsets)), s); err != nil {
		return err
	}
	err = v.write(r.into, ^want, s) // so that a copy that has not run shows
	for i, offset := range r.offsets {
		if err == nil {
			err = s.Copy(slice(r.into.Block, part*device.Size(i), part), slice(b, offset, part))
		}
	}
	if err == nil {
		r.arrived, err = v.mark(s)
	}
	if err != nil {
		v.free(r.into)
		return err
	}
	v.readbacks = append(v.readbacks, r)
	return nil
}

// slice is for a range that is known to be inside b. Any other would give a block that every copy refuses.
func slice(b alloc.Block, offset, n device.Size) alloc.Block {
	part, _ := b.Slice(offset, n)
	return part
}

// write sets every byte of a new block: at once if it is pinned host memory.
func (v *verifier) write(b *block, tag byte, s *alloc.Stream) error {
	if b.tag = tag; b.pool != v.rank.pinned {
		return s.Fill(b.Block, tag)
	}
	data, err := v.rank.mem.Bytes(b.Block)
	for done := copy(data, []byte{tag}); done < len(data); done *= 2 {
		copy(data[done:], data[:done])
	}
	return err
}

// verifyReadbacks waits for all but so many of the readbacks, and compares them.
func (v *verifier) verifyReadbacks(leave int) { v.finish(leave, true) }

// discard drops the readbacks of what failed work has written.
func (v *verifier) discard() { v.finish(0, false) }

func (v *verifier) finish(leave int, compare bool) {
	for ; len(v.readbacks) > leave; v.readbacks = v.readbacks[1:] {
		r := v.readbacks[0]
		v.wait(r.arrived)
		v.retry(r.arrived.Close)
		if compare {
			err := v.compare(r)
			v.count(verify, err)
			v.tolerate(err)
		}
		v.free(r.into)
	}
}

func (v *verifier) compare(r readback) (err error) {
	var got []byte
	if v.can.pins {
		got, err = v.rank.mem.Bytes(r.into.Block)
	} else {
		got = make([]byte, r.into.Size())
		err = v.rank.mem.DefaultStream().Download(context.Background(), got, r.into.Block)
	}
	if part := len(got) / len(r.offsets); err == nil {
		for i, offset := range r.offsets {
			v.match(r.of, offset, got[i*part:][:part], bytes.Repeat([]byte{r.want}, part))
		}
	}
	return err
}

// match reports a corruption unless the bytes from offset on are as wanted.
func (v *verifier) match(b alloc.Block, offset device.Size, got, want []byte) {
	if !v.can.data || bytes.Equal(got, want) {
		return
	}
	i := 0
	for i < len(got)-1 && got[i] == want[i] {
		i++
	}
	v.found(monitor.Corruption, fmt.Sprintf("%s: byte %d of %v is %#02x, not %#02x", v.name, int(offset)+i, b, got[i], want[i]))
}

// closePool leaves what it cannot release now for the end of the round.
func (v *verifier) closePool(p *alloc.Pool) { v.tolerate(p.Close()) }

// stream is a stream that only one actor uses.
type stream struct {
	*alloc.Stream
	wrapped device.Stream // if the allocator did not make it
}

// newStream fails only in a way that has been reported.
func (v *verifier) newStream() (s stream, err error) {
	if v.oneIn(3) {
		v.retry(func() error { s.wrapped, err = v.rank.dev.NewStream(); return err })
		if err == nil {
			s.Stream, err = v.rank.mem.WrapStream(s.wrapped)
			v.tolerate(err)
		}
	} else {
		v.retry(func() error { s.Stream, err = v.rank.mem.NewStream(); return err })
	}
	if err != nil {
		return stream{}, errors.Join(errNotNow, err)
	}
	return s, nil
}

func (v *verifier) closeStream(s stream) {
	if v.retry(s.Close); s.wrapped != nil {
		v.retry(s.wrapped.Close)
	}
}

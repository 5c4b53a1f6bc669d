package stress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/witness"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/poll"
)

const (
	window      = 16 * device.KiB // of a large block, three of these are read back
	maxReadings = 8               // that a hand has under way
	longestLag  = 2 * time.Millisecond
	ballastSize = 256 * device.MiB // a GPU fills it in about 0.1 ms
)

// hand is an actor's means of writing and checking one rank's memory.
type hand struct {
	*actor
	rank     *rank
	readings []reading // oldest first
}

// reading is a copy of parts of a block, which is compared once it has arrived.
type reading struct {
	of      alloc.Block
	offsets []device.Size // of the parts, which are of one size
	want    byte
	into    *block
	arrived device.Event
}

// size returns one from 1 to most. Each power of two is as likely as another.
func (h *hand) size(most device.Size) device.Size {
	return device.Size(math.Pow(float64(most), h.random.Float64()))
}

// anySize is mostly that of a small block.
func (h *hand) anySize() device.Size {
	switch {
	case h.oneIn(100):
		return 8*device.MiB + h.size(8*device.MiB)
	case h.oneIn(16):
		return device.MiB/2 + device.Size(h.random.Int64N(int64(3*device.MiB)))
	}
	return h.size(512 * device.KiB)
}

// largeSize is that of a block that can go in pages.
func (h *hand) largeSize() device.Size {
	return device.MiB + 1 + device.Size(h.random.Int64N(int64(h.size(8)*device.MiB)))
}

// anyPool is mostly the default one.
func (h *hand) anyPool() pool {
	if h.oneIn(3) {
		return pick(h.actor, h.rank.pools)
	}
	return h.rank.standard
}

func (h *hand) newTag() byte { return byte(1 + h.random.IntN(255)) } // fresh memory holds zeros

func (h *hand) free(b *block) { h.rank.free(h.actor, b) }

// filled allocates a block, and enqueues filling it.
func (h *hand) filled(p pool, size device.Size, s *alloc.Stream) (*block, error) {
	b, err := h.rank.alloc(p, size, s)
	if err != nil {
		return nil, err
	}
	if err := h.fill(b, s); err != nil {
		h.free(b)
		return nil, err
	}
	return b, nil
}

func (h *hand) fill(b *block, s *alloc.Stream) error {
	b.tag = h.newTag()
	return s.Fill(b.Block, b.tag)
}

// lag holds a stream up, so that the work after it is still to come when its blocks are freed.
func (h *hand) lag(s *alloc.Stream) {
	raw := s.Raw().(*witness.Stream)
	h.tolerate(raw.Lag(h.upTo(longestLag)))
	if h.rank.ballast != 0 {
		h.tolerate(raw.Burden(h.rank.ballast, ballastSize))
	}
}

// mark returns an event behind the work on s.
func (h *hand) mark(s *alloc.Stream) (e device.Event, err error) {
	if e, err = h.rank.dev.NewEvent(); err != nil {
		return nil, err
	}
	if err = e.Record(s.Raw()); err != nil {
		h.persist(e.Close)
		return nil, err
	}
	return e, nil
}

// order has next wait for the work on first.
func (h *hand) order(first, next *alloc.Stream) error {
	e, err := h.mark(first)
	if err != nil {
		return err
	}
	defer h.persist(e.Close)
	return next.Raw().Wait(e)
}

// wait returns once e is done.
func (h *hand) wait(e device.Event) {
	h.persist(func() error { return poll.Until(context.Background(), e.Done) })
}

// read enqueues reading b back on s. The block may be freed at once.
func (h *hand) read(b *block, s *alloc.Stream) error { return h.expect(b.Block, b.tag, s) }

func (h *hand) expect(b alloc.Block, want byte, s *alloc.Stream) (err error) {
	r, part := reading{of: b, want: want, offsets: []device.Size{0}}, b.Size()
	if last := b.Size() - window; last > 2*window {
		r.offsets, part = append(r.offsets, device.Size(h.random.Int64N(int64(last))), last), window
	}
	staging := h.rank.standard
	if h.can.pins {
		staging = h.rank.pinned
	}
	if r.into, err = h.rank.alloc(staging, part*device.Size(len(r.offsets)), s); err != nil {
		return err
	}
	err = h.write(r.into, ^want, s) // so that a copy that has not run shows
	for i, offset := range r.offsets {
		if err == nil {
			err = s.Copy(slice(r.into.Block, part*device.Size(i), part), slice(b, offset, part))
		}
	}
	if err == nil {
		r.arrived, err = h.mark(s)
	}
	if err != nil {
		h.free(r.into)
		return err
	}
	h.readings = append(h.readings, r)
	return nil
}

// slice is for a range that is known to be inside b. Any other would give a block that every copy refuses.
func slice(b alloc.Block, offset, n device.Size) alloc.Block {
	part, _ := b.Slice(offset, n)
	return part
}

// write sets every byte of a new block: at once if it is pinned host memory.
func (h *hand) write(b *block, tag byte, s *alloc.Stream) error {
	if b.tag = tag; b.pool != h.rank.pinned {
		return s.Fill(b.Block, tag)
	}
	data, err := h.rank.mem.Bytes(b.Block)
	for done := copy(data, []byte{tag}); done < len(data); done *= 2 {
		copy(data[done:], data[:done])
	}
	return err
}

// settle waits for all but so many of the readings, and compares them.
func (h *hand) settle(leave int) { h.finish(leave, true) }

// discard drops the readings of what failed work has written.
func (h *hand) discard() { h.finish(0, false) }

func (h *hand) finish(leave int, compare bool) {
	for ; len(h.readings) > leave; h.readings = h.readings[1:] {
		r := h.readings[0]
		h.wait(r.arrived)
		h.persist(r.arrived.Close)
		if compare {
			err := h.compare(r)
			h.count(verify, err)
			h.tolerate(err)
		}
		h.free(r.into)
	}
}

func (h *hand) compare(r reading) (err error) {
	var got []byte
	if h.can.pins {
		got, err = h.rank.mem.Bytes(r.into.Block)
	} else {
		got = make([]byte, r.into.Size())
		err = h.rank.mem.DefaultStream().Download(context.Background(), got, r.into.Block)
	}
	if part := len(got) / len(r.offsets); err == nil {
		for i, offset := range r.offsets {
			h.match(r.of, offset, got[i*part:][:part], bytes.Repeat([]byte{r.want}, part))
		}
	}
	return err
}

// match reports a corruption unless the bytes from offset on are as wanted.
func (h *hand) match(b alloc.Block, offset device.Size, got, want []byte) {
	if !h.can.data || bytes.Equal(got, want) {
		return
	}
	i := 0
	for i < len(got)-1 && got[i] == want[i] {
		i++
	}
	h.found(witness.Corruption, fmt.Sprintf("%s: byte %d of %v is %#02x, not %#02x", h.name, int(offset)+i, b, got[i], want[i]))
}

// closePool leaves what it cannot release now for the end of the round.
func (h *hand) closePool(p *alloc.Pool) { h.tolerate(p.Close()) }

// stream is one of an actor's own.
type stream struct {
	*alloc.Stream
	wrapped device.Stream // if the allocator did not make it
}

// newStream fails only in a way that has been reported.
func (h *hand) newStream() (s stream, err error) {
	if h.oneIn(3) {
		h.persist(func() error { s.wrapped, err = h.rank.dev.NewStream(); return err })
		if err == nil {
			s.Stream, err = h.rank.mem.WrapStream(s.wrapped)
			h.tolerate(err)
		}
	} else {
		h.persist(func() error { s.Stream, err = h.rank.mem.NewStream(); return err })
	}
	if err != nil {
		return stream{}, errors.Join(errNotNow, err)
	}
	return s, nil
}

func (h *hand) closeStream(s stream) {
	if h.persist(s.Close); s.wrapped != nil {
		h.persist(s.wrapped.Close)
	}
}

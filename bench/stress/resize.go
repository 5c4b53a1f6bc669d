package stress

import (
	"github.com/segalloc/segalloc/device"
)

const resizesInARow = 3

// stripe is a part of a block in which every byte is the same.
type stripe struct {
	offset, size device.Size
	tag          byte
}

// resize grows and shrinks a block while its stream has yet to write it.
// Each growth is filled with another byte, so that pages in the wrong order show.
func (w *worker) resize() error {
	p, size := w.rank.paged, w.largeSize
	if w.oneIn(3) {
		p, size = w.anyPool(), w.anySize
	}
	s := w.anyStream()
	b, err := w.filled(p, size(), s)
	if err != nil {
		return err
	}
	defer func() { w.free(b) }()
	stripes := []stripe{{0, b.Size(), b.tag}}
	for n := 0; n < resizesInARow && err == nil; n++ {
		if w.oneIn(4) {
			w.tolerate(w.readElsewhere(b, stripes[0]))
		}
		old := b.Size()
		b, err = w.resized(b, size())
		stripes = cut(stripes, b.Size())
		if b.Size() > old {
			growth := stripe{old, b.Size() - old, w.newTag()}
			if err = w.fillStripe(b, growth); err == nil {
				stripes = append(stripes, growth)
			}
		}
	}
	for _, part := range stripes {
		w.tolerate(w.expect(slice(b.Block, part.offset, part.size), part.tag, s))
	}
	return err
}

// readElsewhere has another stream read a stripe of b, late.
func (w *worker) readElsewhere(b *block, part stripe) error {
	other := w.otherThan(b.stream)
	w.lag(other)
	if err := w.order(b.stream, other); err != nil {
		return err
	}
	return w.expect(slice(b.Block, part.offset, part.size), part.tag, other)
}

// fillStripe fills a stripe. It waits for the other stream, since a block that shrinks and grows in place gets back bytes that may still be read there.
func (w *worker) fillStripe(b *block, part stripe) error {
	if err := w.order(w.otherThan(b.stream), b.stream); err != nil {
		return err
	}
	return b.stream.Fill(slice(b.Block, part.offset, part.size), part.tag)
}

// cut returns what is left of the stripes in a block of this size.
func cut(stripes []stripe, size device.Size) (left []stripe) {
	for _, part := range stripes {
		if part.size = min(part.size, size-part.offset); part.size > 0 {
			left = append(left, part)
		}
	}
	return left
}

// resized returns the block that takes the place of old in the model. After an error it has old's handle, which must still be good.
func (v *verifier) resized(old *block, size device.Size) (*block, error) {
	k := v.rank
	k.model.remove(old)
	old.freed.Store(true)
	got, err := k.mem.Resize(old.Block, size)
	if err != nil {
		return k.admit(old.pool, old.Size(), old.stream, old.Block), err
	}
	b := k.admit(old.pool, size, old.stream, got)
	if b.Block != old.Block {
		v.refused(old.Block)
	}
	if b.spans() && size > old.Size() && b.sharesMemory(old) {
		v.count(resizeInPages, nil)
	}
	return b, nil
}

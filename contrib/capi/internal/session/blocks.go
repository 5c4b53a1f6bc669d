package session

import (
	"errors"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

// Alloc returns the address of a new block, or 0 for no bytes.
func (s *Session) Alloc(size device.Size, id device.StreamID) (device.Ptr, error) {
	stream, err := s.stream(id)
	if err != nil {
		return 0, err
	}
	b, err := s.Memory.Alloc(size, stream)
	if err != nil || size == 0 {
		return 0, err
	}
	s.blocks.add(b)
	return b.Ptr(), nil
}

// Resize changes the size of the block that starts at p, and returns its new address. After an error it is still at p.
func (s *Session) Resize(p device.Ptr, size device.Size) (device.Ptr, error) {
	if size == 0 {
		return 0, invalid("a block cannot be resized to zero bytes: free it")
	}
	old, found := s.blocks.remove(p)
	if !found {
		return 0, errNoBlock(p)
	}
	resized, err := s.Memory.Resize(old, size)
	if err != nil {
		s.blocks.add(old)
		return 0, err
	}
	s.blocks.add(resized)
	return resized.Ptr(), nil
}

// Free frees the block that starts at p, if p is not 0.
func (s *Session) Free(p device.Ptr) error {
	b, found := s.blocks.remove(p)
	if !found && p != 0 {
		return errNoBlock(p)
	}
	return s.Memory.Free(b)
}

// Free is [Session.Free] on whichever open session has the block.
// One whose Close is unfinished still lists addresses that may be another's by now.
func (t *Table) Free(p device.Ptr) (err error) {
	if s := t.lastOwner.Load(); s != nil {
		if b, found := s.blocks.remove(p); found {
			if err = s.Memory.Free(b); err == nil || !errors.Is(err, alloc.ErrClosed) {
				return err
			}
		}
	}
	for _, s := range t.open.now() {
		if b, found := s.blocks.remove(p); found {
			t.lastOwner.Store(s)
			if err = s.Memory.Free(b); !errors.Is(err, alloc.ErrClosed) {
				return err
			}
		}
	}
	if err != nil || p == 0 {
		return err
	}
	return errNoBlock(p)
}

func errNoBlock(p device.Ptr) error { return invalid("no live block starts at %v", p) }

// Lookup returns the live block that holds p, or the empty one.
func (s *Session) Lookup(p device.Ptr) alloc.Block {
	b, found := s.blocks.find(p)
	if !found {
		_, b, _ = s.Memory.Lookup(p)
	}
	return b
}

// RecordStream says that work on a stream uses the block that holds p.
func (s *Session) RecordStream(p device.Ptr, id device.StreamID) error {
	b, stream, err := s.blockOn(p, id)
	if err != nil {
		return err
	}
	return s.Memory.RecordStream(b, stream)
}

// blockOn returns the live block that holds p, which for 0 is the empty one, and a stream.
func (s *Session) blockOn(p device.Ptr, id device.StreamID) (alloc.Block, *alloc.Stream, error) {
	b := s.Lookup(p)
	if b.Size() == 0 && p != 0 {
		return b, nil, invalid("no live block holds %v", p)
	}
	stream, err := s.stream(id)
	return b, stream, err
}

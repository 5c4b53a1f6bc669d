package session

import (
	"errors"
	"sync"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
)

const shardBits = 6

// blocks finds the live blocks by address. It is in shards, so that threads rarely meet.
type blocks [1 << shardBits]shard

type shard struct {
	mu   sync.Mutex
	live map[device.Ptr]alloc.Block
	_    [48]byte // a cache line each
}

// lock returns the shard of p, locked.
func (b *blocks) lock(p device.Ptr) *shard {
	const golden = 0x9e3779b97f4a7c15 // addresses differ only in their middle bits
	s := &b[uint64(p)*golden>>(64-shardBits)]
	s.mu.Lock()
	return s
}

func (b *blocks) add(block alloc.Block) {
	s := b.lock(block.Ptr())
	if s.live == nil {
		s.live = map[device.Ptr]alloc.Block{}
	}
	s.live[block.Ptr()] = block
	s.mu.Unlock()
}

// remove must come before the free, since another thread may then get the address at once.
func (b *blocks) remove(p device.Ptr) (alloc.Block, bool) {
	s := b.lock(p)
	defer s.mu.Unlock()
	block, found := s.live[p]
	delete(s.live, p)
	return block, found
}

func (b *blocks) clear() {
	for i := range b {
		b[i].mu.Lock()
		b[i].live = nil
		b[i].mu.Unlock()
	}
}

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
	shard := s.blocks.lock(p)
	b, found := shard.live[p]
	shard.mu.Unlock()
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

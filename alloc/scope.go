package alloc

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/scope"
	"github.com/segalloc/segalloc/device"
)

// Scope owns the blocks of one step, so that one call frees them all. A block
// may still be freed on its own. A Scope is safe for concurrent use.
type Scope struct {
	pool   *Pool
	name   string
	label  atomic.Pointer[label.Label]
	blocks *scope.Scope[Block]
}

// NewScope returns an empty scope in the default pool. Its blocks carry the label, unless that is empty.
func (a *Allocator) NewScope(label string) *Scope { return a.defaultPool.NewScope(label) }

// NewScope is [Allocator.NewScope] in this pool.
func (p *Pool) NewScope(label string) *Scope {
	return &Scope{pool: p, name: label, blocks: scope.New(Block.isFreed)}
}

// NewScope returns a scope inside sc, labelled as in "step/attention". Freeing sc frees it too.
func (sc *Scope) NewScope(label string) *Scope {
	if sc.name != "" && label != "" {
		label = "/" + label
	}
	return &Scope{pool: sc.pool, name: sc.name + label, blocks: sc.blocks.NewInner()}
}

// isFreed is for a block that is not empty. Unlike the error of a Free, it makes no garbage.
func (b Block) isFreed() bool {
	h := b.lockHeap()
	defer h.unlock()
	return b.isStale()
}

// Alloc is [Pool.Alloc] for a block that the scope owns.
func (sc *Scope) Alloc(size device.Size, s *Stream) (Block, error) {
	l := sc.label.Load()
	if sc.name != "" && (l == nil || l.Forgotten()) {
		l = sc.pool.alloc.labels.Intern(sc.name)
		sc.label.Store(l)
	}
	b, err := sc.pool.allocateLabelled(size, s, l)
	if b.block != nil {
		sc.blocks.Add(b, true)
	}
	return b, err
}

// Add makes the scope an owner of a live block from any of the allocator's pools. Its label stays.
func (sc *Scope) Add(b Block) error {
	b, err := sc.whole(b)
	if b.block != nil {
		sc.blocks.Add(b, false)
	}
	return err
}

// whole returns the live block that b is, or is a slice of.
func (sc *Scope) whole(b Block) (whole Block, err error) {
	err = sc.pool.alloc.root.withBlock(b, func(_ *heap, b *block) error {
		whole = handleOf(b)
		return nil
	})
	return whole, err
}

// Keep takes a block, or the block that it is a slice of, out of the scope and the scopes
// inside it. The enclosing scope owns it from then on; if there is none, the caller does.
func (sc *Scope) Keep(b Block) error {
	b, err := sc.whole(b)
	if b.block != nil && !sc.blocks.PassUp(b) {
		return fmt.Errorf("alloc: %w: %v is not in scope %q", ErrInvalid, b, sc.name)
	}
	return err
}

// Free frees every block that the scope and the scopes inside it still own,
// newest first, and goes on past errors. The scope can then be used again.
func (sc *Scope) Free() error {
	blocks := sc.blocks.TakeAll()
	left := len(blocks)
	defer func() { sc.blocks.Return(blocks, left) }() // If a subscriber panics, the scope keeps the blocks that are left.
	var errs []error
	for ; left > 0; left-- {
		b := blocks[left-1]
		if b.isFreed() {
			continue
		}
		// Another goroutine may have freed the block since, or closed the allocator.
		if err := sc.pool.alloc.root.Free(b); err != nil && !errors.Is(err, ErrFreed) && !errors.Is(err, errAllocatorClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

package alloc

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/segalloc/segalloc/alloc/internal/label"
	"github.com/segalloc/segalloc/alloc/internal/scope"
	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

// Scope owns the blocks of one step, so that one call frees them all. A block
// may still be freed on its own. A Scope is safe for concurrent use.
type Scope struct {
	pool   *Pool
	label  atomic.Pointer[label.Label]
	blocks *scope.Scope[Block]
}

// NewScope returns an empty scope in the default pool. Its blocks carry the label, unless that is empty.
func (a *Allocator) NewScope(label string) *Scope { return a.defaultPool.NewScope(label) }

// NewScope is [Allocator.NewScope] in this pool.
func (p *Pool) NewScope(label string) *Scope { return &Scope{pool: p, blocks: scope.New[Block](label)} }

// NewScope returns a scope inside sc, labelled as in "step/attention". Freeing sc frees it too.
func (sc *Scope) NewScope(label string) *Scope {
	outer := sc.blocks.Name()
	if outer != "" && label != "" {
		label = "/" + label
	}
	return &Scope{pool: sc.pool, blocks: sc.blocks.NewInner(outer + label)}
}

// Alloc is [Pool.Alloc] for a block that the scope owns.
func (sc *Scope) Alloc(size device.Size, s *Stream) (Block, error) {
	return sc.AllocAligned(size, sizes.Alignment, s)
}

// AllocAligned is [Pool.AllocAligned] for a block that the scope owns.
func (sc *Scope) AllocAligned(size, alignment device.Size, s *Stream) (b Block, err error) {
	if err := checkAlignment(alignment); err != nil {
		return Block{}, err
	}
	err = sc.pool.underScopeLimit(size, func() (refusal *scope.Refusal, err error) {
		b, refusal, err = sc.tryAlloc(size, alignment, s)
		return refusal, err
	})
	return b, err
}

// tryAlloc checks the limits first, so that a request beyond one maps no memory. It sets no room aside,
// because the allocation may yet fail, and other requests would then have been refused for nothing.
func (sc *Scope) tryAlloc(size, alignment device.Size, s *Stream) (Block, *scope.Refusal, error) {
	if refusal := sc.blocks.CheckRoom(size); refusal != nil {
		return Block{}, refusal, nil
	}
	b, err := sc.pool.allocateLabelled(size, alignment, s, sc.currentLabel())
	if err != nil {
		return Block{}, nil, err
	}
	// An error means that the block has been freed already, by Close for one. The next call on it says so.
	if refusal, _ := sc.tryAdd(b); refusal != nil {
		return Block{}, refusal, sc.pool.alloc.root.Free(b)
	}
	return b, nil, nil
}

func (sc *Scope) currentLabel() *label.Label {
	l := sc.label.Load()
	if name := sc.blocks.Name(); name != "" && (l == nil || l.Forgotten()) {
		l = sc.pool.alloc.labels.Intern(name)
		sc.label.Store(l)
	}
	return l
}

// Add makes the scope an owner of a live block from any of the allocator's pools, or of the block that
// it is a slice of. Its label stays. If a limit has no room for the block, it stays with its present owners.
func (sc *Scope) Add(b Block) error {
	var size device.Size
	if err := sc.pool.alloc.root.withBlock(b, func(_ *heap, b *block) error {
		size = b.Data.requested
		return nil
	}); err != nil {
		return err
	}
	return sc.pool.underScopeLimit(size, func() (*scope.Refusal, error) { return sc.tryAdd(b) })
}

func (sc *Scope) tryAdd(b Block) (refusal *scope.Refusal, err error) {
	err = sc.pool.alloc.root.withBlock(b, func(h *heap, b *block) error {
		refusal = sc.blocks.Add(handleOf(b), b.Data.requested, &h.extrasOf(b).owners)
		return nil
	})
	return refusal, err
}

// underScopeLimit calls try, which gives a scope a block of the given size, and turns a refusal that garbage does not explain into an error.
func (p *Pool) underScopeLimit(size device.Size, try func() (*scope.Refusal, error)) error {
	refusal, err := try()
	if refusal != nil && err == nil {
		p.alloc.withoutGarbage(context.Background(), func() bool {
			refusal, err = try()
			return refusal == nil || err != nil || size > refusal.Limit
		})
	}
	if refusal == nil || err != nil {
		return err
	}
	return &OOMError{
		Device: p.alloc.info, Pool: p.name, Requested: size, Reason: Full,
		ScopeLimit: true, Scope: refusal.Scope, Limit: refusal.Limit, Allocated: refusal.Bytes,
	}
}

// Keep takes a block, or the block that it is a slice of, out of the scope and the scopes
// inside it. The enclosing scope owns it from then on; if there is none, the caller does.
func (sc *Scope) Keep(b Block) error {
	return sc.pool.alloc.root.withBlock(b, func(h *heap, b *block) error {
		if !sc.blocks.PassUp(&h.extrasOf(b).owners) {
			return fmt.Errorf("alloc: %w: %v is not in scope %q", ErrInvalid, handleOf(b), sc.blocks.Name())
		}
		return nil
	})
}

// Free frees every block that the scope and the scopes inside it still own,
// newest first, and goes on past errors. The scope can then be used again.
func (sc *Scope) Free() error {
	taken := sc.blocks.TakeAll()
	defer sc.blocks.Return(taken) // If a subscriber panics, the scope keeps the blocks that are left.
	var errs []error
	for _, b := range taken.Blocks {
		// Another goroutine may have freed the block since, or closed the allocator.
		if err := sc.pool.alloc.root.Free(b); err != nil && !errors.Is(err, ErrFreed) && !errors.Is(err, errAllocatorClosed) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// ScopeStats is the live blocks that a scope and the scopes inside it own. A block with several owners counts once.
type ScopeStats struct {
	Blocks    int64
	Bytes     device.Size // as requested
	PeakBytes device.Size // since the scope was made, or since [Scope.ResetPeak]
}

// Stats returns the scope's counts at one moment. A block stops counting as soon as it is freed, or leaves the scope by Keep.
func (sc *Scope) Stats() ScopeStats { return ScopeStats(sc.blocks.Stats()) }

// ResetPeak sets the peak of this scope alone to its present bytes.
func (sc *Scope) ResetPeak() { sc.blocks.ResetPeak() }

// SetLimit caps the bytes in [Scope.Stats]; zero removes the cap. The blocks that the scope has already stay.
//
// An Alloc, Add or Resize that would pass the cap, here or in a scope inside this one, returns an [*OOMError] that names
// this scope. The device is not short of memory then, so there is no event, count or call to the handler.
func (sc *Scope) SetLimit(limit device.Size) error {
	if limit < 0 {
		return fmt.Errorf("alloc: %w: limit %d is negative", ErrInvalid, limit)
	}
	sc.blocks.SetLimit(limit)
	return nil
}

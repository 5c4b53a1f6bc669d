package alloc

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/device"
)

// Scope owns the blocks of one step, so that one call frees them all. A block
// may still be freed on its own. A Scope is safe for concurrent use.
type Scope struct {
	pool   *Pool
	parent *Scope
	name   string

	mu       sync.Mutex // a scope's before its parent's
	label    *label
	blocks   []Block
	children []*Scope // those that may own blocks
	listed   bool     // among the parent's children
}

// NewScope returns an empty scope in the default pool. Its blocks carry the label, unless that is empty.
func (a *Allocator) NewScope(label string) *Scope { return a.DefaultPool().NewScope(label) }

// NewScope is [Allocator.NewScope] in this pool.
func (p *Pool) NewScope(label string) *Scope { return &Scope{pool: p, name: label} }

// NewScope returns a scope inside sc, labelled as in "step/attention". Freeing sc frees it too.
func (sc *Scope) NewScope(label string) *Scope {
	if sc.name != "" && label != "" {
		label = "/" + label
	}
	return &Scope{pool: sc.pool, parent: sc, name: sc.name + label}
}

// Alloc is [Pool.Alloc] for a block that the scope owns.
func (sc *Scope) Alloc(size device.Size, s *Stream) (Block, error) {
	if sc == nil || sc.pool == nil || sc.pool.alloc == nil {
		return Block{}, errNoPool
	}
	sc.mu.Lock()
	if sc.label == nil || sc.label.blocks.Load() < 0 {
		sc.label = sc.pool.alloc.labels.intern(sc.name)
	}
	l := sc.label
	sc.mu.Unlock()
	b, err := sc.pool.allocNoted(size, s, l)
	sc.own(b)
	return b, err
}

// Add makes the scope an owner of a live block from any of the allocator's pools.
func (sc *Scope) Add(b Block) error {
	if sc == nil || sc.pool == nil || sc.pool.alloc == nil {
		return errNoPool
	}
	err := sc.root().withBlock(b, func(n *node) error {
		b = n.block()
		return nil
	})
	if err == nil {
		sc.own(b)
	}
	return err
}

func (sc *Scope) root() *Allocator { return sc.pool.alloc.root() }

func (sc *Scope) own(b Block) {
	if b.node == nil {
		return
	}
	sc.mu.Lock()
	defer sc.mu.Unlock()
	if len(sc.blocks) == cap(sc.blocks) {
		// A long-lived scope would otherwise keep an entry for every block there has been.
		sc.blocks = slices.DeleteFunc(sc.blocks, func(b Block) bool {
			return sc.root().withBlock(b, func(*node) error { return nil }) != nil
		})
		sc.blocks = slices.Grow(sc.blocks, len(sc.blocks))
	}
	sc.blocks = append(sc.blocks, b)
	sc.enlist()
}

// enlist makes sure that the enclosing scopes know of sc. It needs sc.mu.
func (sc *Scope) enlist() {
	if p := sc.parent; p != nil && !sc.listed {
		p.mu.Lock()
		defer p.mu.Unlock()
		sc.listed = true
		if !slices.Contains(p.children, sc) {
			p.children = append(p.children, sc)
		}
		p.enlist()
	}
}

// Keep takes a block, or the block that it is a slice of, out of the scope. The
// enclosing scope owns it from then on; if there is none, the caller does.
func (sc *Scope) Keep(b Block) error {
	if b.node == nil {
		return nil
	}
	if sc == nil || sc.pool == nil || sc.pool.alloc == nil {
		return errNoPool
	}
	if err := sc.root().withBlock(b, func(n *node) error { b = n.block(); return nil }); err != nil {
		return err
	}
	if !sc.disown(b) {
		return fmt.Errorf("alloc: %w: %v is not in scope %q", ErrInvalid, b, sc.name)
	}
	if sc.parent != nil {
		sc.parent.own(b)
	}
	return nil
}

// disown takes b out of sc and out of the scopes inside it.
func (sc *Scope) disown(b Block) (found bool) {
	sc.mu.Lock()
	before := len(sc.blocks)
	sc.blocks = slices.DeleteFunc(sc.blocks, func(other Block) bool { return other == b })
	found = len(sc.blocks) < before
	children := slices.Clone(sc.children)
	sc.mu.Unlock()
	for _, child := range children {
		found = child.disown(b) || found
	}
	return found
}

// Free frees every block that the scope and the scopes inside it still own,
// newest first, and goes on past errors. The scope can then be used again.
func (sc *Scope) Free() error {
	if sc == nil {
		return nil
	}
	sc.mu.Lock()
	blocks, children := sc.blocks, sc.children
	sc.blocks, sc.children = nil, nil
	if p := sc.parent; p != nil && sc.listed {
		p.mu.Lock()
		p.children = slices.DeleteFunc(p.children, func(other *Scope) bool { return other == sc })
		p.mu.Unlock()
	}
	sc.listed = false
	sc.mu.Unlock()

	var errs []error
	for _, child := range slices.Backward(children) {
		errs = append(errs, child.Free())
	}
	for _, b := range slices.Backward(blocks) {
		// Closing the allocator has freed the block too.
		if err := sc.root().Free(b); err != nil && !errors.Is(err, ErrFreed) && !errors.Is(err, errAllocatorClosed) {
			errs = append(errs, err)
		}
	}

	sc.mu.Lock()
	defer sc.mu.Unlock()
	if sc.blocks == nil {
		sc.blocks = blocks[:0]
	}
	return errors.Join(errs...)
}

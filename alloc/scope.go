package alloc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// Scope owns the blocks of one step, so that one call frees them all. A block
// may still be freed on its own. A Scope is safe for concurrent use.
type Scope struct {
	pool   *Pool
	parent *Scope
	name   string
	label  atomic.Pointer[label]
	deeds  *deeds
	since  uint64 // no deed before this one is its own or an inner scope's, and none at all if 0; guarded by deeds.mu
}

// deeds lists the blocks of an outermost scope and of all the scopes inside it.
// No scope knows those inside it, so one that is dropped leaves nothing behind.
type deeds struct {
	mu      sync.Mutex // taken before the allocator's locks
	list    []deed     // oldest first
	last    uint64
	repeats bool    // a block may be listed twice
	scratch []Block // for Free, which must not hold mu while it calls the allocator
}

type deed struct {
	block  Block
	owner  *Scope
	number uint64
}

// NewScope returns an empty scope in the default pool. Its blocks carry the label, unless that is empty.
func (a *Allocator) NewScope(label string) *Scope { return a.DefaultPool().NewScope(label) }

// NewScope is [Allocator.NewScope] in this pool.
func (p *Pool) NewScope(label string) *Scope { return &Scope{pool: p, name: label, deeds: new(deeds)} }

// NewScope returns a scope inside sc, labelled as in "step/attention". Freeing sc frees it too.
func (sc *Scope) NewScope(label string) *Scope {
	if sc.unmade() {
		return new(Scope)
	}
	if sc.name != "" && label != "" {
		label = "/" + label
	}
	return &Scope{pool: sc.pool, parent: sc, name: sc.name + label, deeds: sc.deeds}
}

func (sc *Scope) unmade() bool { return sc == nil || sc.pool.unmade() }

func (sc *Scope) within(outer *Scope) bool {
	for sc != nil && sc != outer {
		sc = sc.parent
	}
	return sc != nil
}

// Alloc is [Pool.Alloc] for a block that the scope owns.
func (sc *Scope) Alloc(size device.Size, s *Stream) (Block, error) {
	if sc.unmade() {
		return Block{}, errNoScope
	}
	l := sc.label.Load()
	if sc.name != "" && (l == nil || l.dropped()) {
		l = sc.pool.alloc.labels.intern(sc.name)
		sc.label.Store(l)
	}
	b, err := sc.pool.allocNoted(size, s, l)
	sc.own(b, false)
	return b, err
}

// Add makes the scope an owner of a live block from any of the allocator's pools. Its label stays.
func (sc *Scope) Add(b Block) error {
	b, err := sc.whole(b)
	sc.own(b, true)
	return err
}

// whole returns the live block that b is, or is a slice of.
func (sc *Scope) whole(b Block) (whole Block, err error) {
	if sc.unmade() {
		return Block{}, errNoScope
	}
	err = sc.pool.alloc.root().withBlock(b, func(n *node) error {
		whole = n.block()
		return nil
	})
	return whole, err
}

func (sc *Scope) own(b Block, mayRepeat bool) {
	if b.node == nil {
		return
	}
	d := sc.deeds
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.repeats = d.repeats || mayRepeat; len(d.list) == cap(d.list) {
		d.prune()
	}
	d.last++
	d.list = append(d.list, deed{b, sc, d.last})
	for ; sc != nil; sc = sc.parent {
		sc.since = cmp.Or(sc.since, d.last)
	}
}

// prune keeps a long-lived scope from listing every block there has been. It needs mu.
func (d *deeds) prune() {
	d.list = slices.DeleteFunc(d.list, func(e deed) bool { return e.block.freed() })
	if d.repeats {
		seen := map[deed]bool{}
		d.list = slices.DeleteFunc(d.list, func(e deed) bool {
			e.number = 0
			repeated := seen[e]
			seen[e] = true
			return repeated
		})
	}
	d.list = slices.Grow(d.list, len(d.list))
}

// freed takes the lock of b's heap. Unlike lockBlock, it makes no garbage.
func (b Block) freed() bool {
	h := b.node.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	return b.node.gen != b.gen
}

// revise calls keep, oldest first, with each deed of sc's and of the scopes
// inside it, and drops those for which it returns false. It needs deeds.mu.
func (sc *Scope) revise(keep func(*deed) bool) {
	if sc.since == 0 {
		return
	}
	d := sc.deeds
	kept, _ := slices.BinarySearchFunc(d.list, sc.since, func(e deed, since uint64) int { return cmp.Compare(e.number, since) })
	for i := kept; i < len(d.list); i++ {
		if e := &d.list[i]; !e.owner.within(sc) || keep(e) {
			d.list[kept] = *e
			kept++
		}
	}
	d.list = slices.Delete(d.list, kept, len(d.list))
}

// Keep takes a block, or the block that it is a slice of, out of the scope and the scopes
// inside it. The enclosing scope owns it from then on; if there is none, the caller does.
func (sc *Scope) Keep(b Block) error {
	b, err := sc.whole(b)
	if b.node == nil {
		return err
	}
	sc.deeds.mu.Lock()
	defer sc.deeds.mu.Unlock()
	found := false
	sc.revise(func(e *deed) bool {
		if e.block == b {
			found, e.owner = true, sc.parent
		}
		return e.owner != nil
	})
	if !found {
		return fmt.Errorf("alloc: %w: %v is not in scope %q", ErrInvalid, b, sc.name)
	}
	return nil
}

// Free frees every block that the scope and the scopes inside it still own,
// newest first, and goes on past errors. The scope can then be used again.
func (sc *Scope) Free() error {
	if sc.unmade() {
		return nil
	}
	d := sc.deeds
	d.mu.Lock()
	blocks := d.scratch
	d.scratch = nil
	sc.revise(func(e *deed) bool {
		blocks = append(blocks, e.block)
		for inner := e.owner; inner != sc; inner = inner.parent {
			inner.since = 0
		}
		return false
	})
	sc.since = 0
	d.repeats = d.repeats && len(d.list) > 0
	d.mu.Unlock()

	var errs []error
	// Not slices.Backward, which would show in the stack of each free.
	for i := len(blocks) - 1; i >= 0; i-- {
		if blocks[i].freed() {
			continue
		}
		// Another goroutine may have freed it since, or closed the allocator.
		if err := sc.pool.alloc.root().Free(blocks[i]); err != nil && !errors.Is(err, ErrFreed) && !errors.Is(err, errAllocatorClosed) {
			errs = append(errs, err)
		}
	}

	clear(blocks)
	d.mu.Lock()
	defer d.mu.Unlock()
	if cap(blocks) > cap(d.scratch) {
		d.scratch = blocks[:0]
	}
	return errors.Join(errs...)
}

package scope

import (
	"sync"
	"sync/atomic"

	"github.com/segalloc/segalloc/device"
)

// entry says that a scope owns a block.
type entry[B any] struct {
	block B
	size  device.Size
	// These two change under the lock of the block's Owners. The owner changes under the tree's too, so either lock is enough to read it.
	owner   *Scope[B]
	sibling *entry[B] // This is the block's next entry, which may be in another tree.

	// The tree's lock guards these fields.
	older, newer *entry[B]
	takenBy      uint64 // This is the number of the call to TakeAll that has the block, or 0.
}

// tree is what an outermost scope shares with the scopes inside it.
type tree[B any] struct {
	hadLimit atomic.Bool // It spares a lock to the trees in which no scope has ever had a limit.

	mu     sync.Mutex
	newest *entry[B]
	spare  *entry[B] // These are unused entries, linked by older.
	made   int       // This counts the entries, spare or not.
	takes  uint64    // This counts the calls to TakeAll.
	buffer []B       // TakeAll lends it out, so that freeing a scope makes no garbage.
}

// newEntry returns a blank entry that is the newest in the list. If there is no spare one,
// it makes as many as the tree has already, so that a growing tree seldom allocates.
func (t *tree[B]) newEntry() *entry[B] {
	if t.spare == nil {
		slab := make([]entry[B], t.made+1)
		t.made += len(slab)
		for i := range slab {
			slab[i].older = t.spare
			t.spare = &slab[i]
		}
	}
	e := t.spare
	t.spare = e.older
	e.older = t.newest
	if t.newest != nil {
		t.newest.newer = e
	}
	t.newest = e
	return e
}

// recycle undoes newEntry.
func (t *tree[B]) recycle(e *entry[B]) {
	if e.older != nil {
		e.older.newer = e.newer
	}
	if e.newer != nil {
		e.newer.older = e.older
	} else {
		t.newest = e.older
	}
	*e = entry[B]{older: t.spare}
	t.spare = e
}

// Owners is the scopes that own one block. The zero Owners has none.
type Owners[B any] struct{ first *entry[B] }

// Scopes returns the scopes that own the block.
func (o *Owners[B]) Scopes() (list []*Scope[B]) {
	for e := o.first; e != nil; e = e.sibling {
		list = append(list, e.owner)
	}
	return list
}

// Clear takes the block out of all its scopes.
func (o *Owners[B]) Clear() {
	for o.first != nil {
		e, t := o.first, o.first.owner.tree
		t.mu.Lock()
		o.first = e.sibling
		o.count(e, -1)
		t.recycle(e)
		t.mu.Unlock()
	}
}

// has reports whether the scope itself is an owner.
func (o *Owners[B]) has(s *Scope[B]) bool {
	e := o.first
	for e != nil && e.owner != s {
		e = e.sibling
	}
	return e != nil
}

// anyWithin reports whether an entry other than the given one has the block count in a scope.
func (o *Owners[B]) anyWithin(s *Scope[B], except *entry[B]) bool {
	for e := o.first; e != nil; e = e.sibling {
		if e != except && e.owner.isWithin(s) {
			return true
		}
	}
	return false
}

// count adds an entry to the counts of its owner and the enclosing scopes, or with a sign of -1 subtracts it. The caller holds the tree's lock.
func (o *Owners[B]) count(e *entry[B], sign int) {
	for s := e.owner; s != nil; s = s.parent {
		s.entries += sign
		if !o.anyWithin(s, e) {
			s.stats.Blocks += int64(sign)
			s.stats.Bytes += device.Size(sign) * e.size
			s.stats.PeakBytes = max(s.stats.PeakBytes, s.stats.Bytes)
		}
	}
}

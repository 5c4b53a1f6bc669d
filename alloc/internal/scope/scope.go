// Package scope keeps track of which blocks belong to which scope, where scopes nest.
//
// An outermost scope and all the scopes inside it share one list of entries, oldest first. No scope
// points to the scopes inside it, so a scope that the program drops leaves nothing behind. Each scope
// remembers the number of its first entry, so that freeing it does not look at older ones.
package scope

import (
	"cmp"
	"slices"
	"sync"
)

// Scope owns blocks of the type B. It is safe for concurrent use.
type Scope[B comparable] struct {
	parent *Scope[B]
	list   *list[B]
	// first is the number of the oldest entry that may belong to the scope or to one inside it, or 0 if there is none. The list's lock guards it.
	first uint64
}

type list[B comparable] struct {
	isFreed func(B) bool

	mu         sync.Mutex // It is taken before the allocator's locks, which isFreed takes.
	entries    []entry[B]
	lastNumber uint64
	mayRepeat  bool // A block may be listed twice for the same scope.
	buffer     []B  // TakeAll lends it out, so that freeing a scope makes no garbage.
}

type entry[B comparable] struct {
	block  B
	owner  *Scope[B]
	number uint64
}

// New returns an outermost scope. It calls isFreed to forget the blocks that have been freed on their own.
func New[B comparable](isFreed func(B) bool) *Scope[B] {
	return &Scope[B]{list: &list[B]{isFreed: isFreed}}
}

// NewInner returns a scope inside s.
func (s *Scope[B]) NewInner() *Scope[B] { return &Scope[B]{parent: s, list: s.list} }

func (s *Scope[B]) isWithin(outer *Scope[B]) bool {
	for s != nil && s != outer {
		s = s.parent
	}
	return s != nil
}

// Add makes the scope an owner of a block. The caller sets isNew if no scope can have the block yet.
func (s *Scope[B]) Add(block B, isNew bool) {
	l := s.list
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mayRepeat = l.mayRepeat || !isNew
	if len(l.entries) == cap(l.entries) {
		l.prune()
	}
	l.lastNumber++
	l.entries = append(l.entries, entry[B]{block, s, l.lastNumber})
	for owner := s; owner != nil; owner = owner.parent {
		owner.first = cmp.Or(owner.first, l.lastNumber)
	}
}

// prune keeps a long-lived scope from listing every block that there has been. It then
// leaves as much room as there are entries, so that its cost is constant for each on average.
func (l *list[B]) prune() {
	l.entries = slices.DeleteFunc(l.entries, func(e entry[B]) bool { return l.isFreed(e.block) })
	if l.mayRepeat {
		seen := map[entry[B]]bool{}
		l.entries = slices.DeleteFunc(l.entries, func(e entry[B]) bool {
			e.number = 0
			repeated := seen[e]
			seen[e] = true
			return repeated
		})
	}
	l.entries = slices.Grow(l.entries, len(l.entries))
}

// revise calls keep, oldest first, with each entry of the scope and of those
// inside it, and drops the entries for which it returns false. The caller holds the list's lock.
func (s *Scope[B]) revise(keep func(*entry[B]) bool) {
	if s.first == 0 {
		return
	}
	l := s.list
	kept, _ := slices.BinarySearchFunc(l.entries, s.first, func(e entry[B], first uint64) int { return cmp.Compare(e.number, first) })
	for i := kept; i < len(l.entries); i++ {
		if e := &l.entries[i]; !e.owner.isWithin(s) || keep(e) {
			l.entries[kept] = *e
			kept++
		}
	}
	l.entries = slices.Delete(l.entries, kept, len(l.entries))
}

// PassUp gives a block of the scope, or of one inside it, to the scope's parent. In an outermost
// scope the block then has no owner. It reports whether it found the block.
func (s *Scope[B]) PassUp(block B) (found bool) {
	s.list.mu.Lock()
	defer s.list.mu.Unlock()
	s.revise(func(e *entry[B]) bool {
		if e.block == block {
			found = true
			e.owner = s.parent
		}
		return e.owner != nil
	})
	return found
}

// TakeAll empties the scope and those inside it, and returns their blocks, oldest first. The caller passes the slice to Return.
func (s *Scope[B]) TakeAll() []B {
	l := s.list
	l.mu.Lock()
	defer l.mu.Unlock()
	blocks := l.buffer
	l.buffer = nil
	s.revise(func(e *entry[B]) bool {
		blocks = append(blocks, e.block)
		for inner := e.owner; inner != s; inner = inner.parent {
			inner.first = 0
		}
		return false
	})
	s.first = 0
	l.mayRepeat = l.mayRepeat && len(l.entries) > 0
	return blocks
}

// Return takes back the slice from TakeAll. The scope owns again the first kept blocks in it, which the caller has not freed.
func (s *Scope[B]) Return(blocks []B, kept int) {
	for _, block := range blocks[:kept] {
		s.Add(block, false)
	}
	clear(blocks)
	l := s.list
	l.mu.Lock()
	defer l.mu.Unlock()
	if cap(blocks) > cap(l.buffer) {
		l.buffer = blocks[:0]
	}
}

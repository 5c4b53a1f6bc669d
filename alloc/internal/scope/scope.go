// Package scope keeps track of which blocks belong to which scope, and counts them, where scopes nest.
//
// An outermost scope and all the scopes inside it are a tree, which has one lock and one list of entries, in the order
// of their age. An entry says that a scope owns a block, and lasts until the block is freed. A block may have several
// owners, and counts once in each scope that is or encloses one of them. No scope points to the scopes inside
// it, so a scope that the program drops leaves nothing behind.
//
// The caller keeps each block's [Owners] under a lock of its own, which it takes before a tree's.
package scope

import "github.com/segalloc/segalloc/device"

// Scope owns blocks of the type B. It is safe for concurrent use.
type Scope[B any] struct {
	name   string
	parent *Scope[B]
	tree   *tree[B]

	// The tree's lock guards these fields. The counts include the scopes inside this one.
	stats   Stats
	limit   device.Size // It is 0 if there is no limit.
	entries int
}

// Stats is the live blocks of a scope. It has the fields of alloc.ScopeStats.
type Stats struct {
	Blocks           int64
	Bytes, PeakBytes device.Size
}

// Refusal names the scope whose limit has no room for a block.
type Refusal struct {
	Scope        string
	Limit, Bytes device.Size
}

// New returns an outermost scope.
func New[B any](name string) *Scope[B] { return &Scope[B]{name: name, tree: new(tree[B])} }

// NewInner returns a scope inside s.
func (s *Scope[B]) NewInner(name string) *Scope[B] {
	return &Scope[B]{name: name, parent: s, tree: s.tree}
}

// Name returns the name that the scope was made with.
func (s *Scope[B]) Name() string { return s.name }

func (s *Scope[B]) isWithin(outer *Scope[B]) bool {
	for s != nil && s != outer {
		s = s.parent
	}
	return s != nil
}

// Stats returns the counts of the scope and those inside it.
func (s *Scope[B]) Stats() Stats {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	return s.stats
}

// ResetPeak sets the scope's peak to its present bytes.
func (s *Scope[B]) ResetPeak() {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	s.stats.PeakBytes = s.stats.Bytes
}

// SetLimit caps the bytes of the scope and those inside it. Zero removes the cap.
func (s *Scope[B]) SetLimit(limit device.Size) {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	s.limit = limit
	s.tree.hadLimit.Store(true)
}

// CheckRoom returns what Add would for a new block. It sets nothing aside.
func (s *Scope[B]) CheckRoom(size device.Size) *Refusal {
	if size <= 0 || !s.tree.hadLimit.Load() {
		return nil
	}
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	return s.checkRoom(size, &Owners[B]{})
}

// checkRoom is called under the tree's lock. It passes over the scopes that count the block already.
func (s *Scope[B]) checkRoom(size device.Size, owners *Owners[B]) *Refusal {
	for ; s != nil; s = s.parent {
		if s.limit != 0 && size > s.limit-s.stats.Bytes && !owners.anyWithin(s, nil) {
			return &Refusal{s.name, s.limit, s.stats.Bytes}
		}
	}
	return nil
}

// Add makes the scope an owner of a block, unless that would pass its limit or that of an enclosing scope.
func (s *Scope[B]) Add(block B, size device.Size, owners *Owners[B]) *Refusal {
	if owners.has(s) {
		return nil
	}
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	if refusal := s.checkRoom(size, owners); refusal != nil {
		return refusal
	}
	s.add(block, size, owners)
	return nil
}

// Inherit is Add with no regard to limits, for a block that has taken the place of one of the scope's.
func (s *Scope[B]) Inherit(block B, size device.Size, owners *Owners[B]) {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	s.add(block, size, owners)
}

// add is called under the tree's lock.
func (s *Scope[B]) add(block B, size device.Size, owners *Owners[B]) {
	e := s.tree.newEntry()
	e.block, e.size, e.owner = block, size, s
	e.sibling, owners.first = owners.first, e
	owners.count(e, 1)
}

// PassUp gives a block of the scope, or of one inside it, to the scope's parent. In an outermost scope the
// block then has no owner in the tree. It reports whether it found the block, which it does not after TakeAll.
func (s *Scope[B]) PassUp(owners *Owners[B]) (found bool) {
	s.tree.mu.Lock()
	defer s.tree.mu.Unlock()
	for link := &owners.first; *link != nil; {
		e := *link
		if !e.owner.isWithin(s) || e.takenBy != 0 {
			link = &e.sibling
			continue
		}
		found = true
		owners.count(e, -1)
		if s.parent == nil || owners.has(s.parent) {
			*link = e.sibling
			s.tree.recycle(e)
			continue
		}
		e.owner = s.parent
		owners.count(e, 1)
	}
	return found
}

// Taken is the blocks that the caller of TakeAll is to free.
type Taken[B any] struct {
	Blocks []B // The newest comes first.
	number uint64
}

// TakeAll returns the blocks of the scope and those inside it, other than those that another call has taken.
// They count until they are freed. The caller passes the result to Return.
func (s *Scope[B]) TakeAll() Taken[B] {
	t := s.tree
	t.mu.Lock()
	defer t.mu.Unlock()
	t.takes++
	taken := Taken[B]{t.buffer, t.takes}
	t.buffer = nil
	for e := range s.newestFirst {
		if e.takenBy == 0 {
			e.takenBy = taken.number
			taken.Blocks = append(taken.Blocks, e.block)
		}
	}
	return taken
}

// Return ends what TakeAll began. The blocks that the caller has not freed can be taken again.
func (s *Scope[B]) Return(taken Taken[B]) {
	clear(taken.Blocks)
	t := s.tree
	t.mu.Lock()
	defer t.mu.Unlock()
	for e := range s.newestFirst {
		if e.takenBy == taken.number {
			e.takenBy = 0
		}
	}
	if cap(taken.Blocks) > cap(t.buffer) {
		t.buffer = taken.Blocks[:0]
	}
}

// newestFirst yields the entries of the scope and those inside it, and looks at none that is older than all of them. The caller holds the tree's lock.
func (s *Scope[B]) newestFirst(yield func(*entry[B]) bool) {
	for e, left := s.tree.newest, s.entries; left > 0; e = e.older {
		if !e.owner.isWithin(s) {
			continue
		}
		left--
		if !yield(e) {
			return
		}
	}
}

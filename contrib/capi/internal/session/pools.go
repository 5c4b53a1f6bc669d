package session

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
)

// Pool returns an open pool. The ID 0 is the default pool.
func (s *Session) Pool(id ID) (*alloc.Pool, error) {
	if id == 0 {
		return s.Memory.DefaultPool(), nil
	}
	if p := s.pools.get(id); p != nil {
		return p, nil
	}
	return nil, invalid("pool %d is not open on this allocator", id)
}

// PoolNamed returns the ID of the open pool from NewPool that has a name, or 0.
func (s *Session) PoolNamed(name string) ID { return s.poolIDs.get(name) }

// NewPool makes a pool. If the name is taken, as it is by a closed pool that still has blocks, the ID is added to it.
func (s *Session) NewPool(name string, options ...alloc.PoolOption) (ID, error) {
	s.naming.Lock()
	defer s.naming.Unlock()
	id := newID()
	taken := append(s.Memory.Pools(), s.Memory.HostPool())
	for slices.ContainsFunc(taken, func(p *alloc.Pool) bool { return p.Name() == name }) {
		name = fmt.Sprintf("%s #%d", name, id)
	}
	p, err := s.Memory.NewPool(name, options...)
	if err != nil {
		return 0, err
	}
	s.pools.put(id, p)
	s.poolIDs.put(name, id)
	return id, nil
}

// ClosePool closes a pool from NewPool, and forgets it even if its segments cannot all be released yet.
func (s *Session) ClosePool(id ID) error {
	p := s.pools.get(id)
	if p == nil {
		return invalid("pool %d is not open on this allocator, or is the default one", id)
	}
	s.pools.remove(id, p)
	s.poolIDs.remove(p.Name(), id)
	return finalError(p.Close())
}

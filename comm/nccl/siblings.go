package nccl

import (
	"context"
	"sync"

	"github.com/segalloc/segalloc/comm"
)

// siblings are the ranks of one communicator that are in this process.
//
// NCCL ties them together: a revoke returns only once all of them have been
// revoked, so one that was merely destroyed would block it for ever. Hence an
// abort spreads to all, and does without a revoke if one is gone already.
type siblings struct {
	mu        sync.Mutex
	members   int // that have not left
	comms     []*comm.Comm
	aborting  bool
	destroyed bool // one left before the abort began
}

// join returns the siblings for id, with one more member.
func (l *Library) join(id UniqueID) *siblings {
	l.mu.Lock()
	defer l.mu.Unlock()
	for other, s := range l.siblings {
		s.mu.Lock()
		if s.members == 0 {
			delete(l.siblings, other)
		}
		s.mu.Unlock()
	}
	s := l.siblings[id]
	if s == nil {
		s = new(siblings)
		l.siblings[id] = s
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members++
	return s
}

// add has c aborted along with the others.
func (s *siblings) add(c *comm.Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.comms = append(s.comms, c); s.aborting {
		startAbort(c)
	}
}

// abort starts to abort them all, and reports whether a revoke can return.
func (s *siblings) abort() (revocable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.aborting {
		s.aborting = true
		for _, c := range s.comms {
			startAbort(c)
		}
	}
	return !s.destroyed
}

// startAbort leaves the outcome for c's owner, whose own Abort or Close returns it.
func startAbort(c *comm.Comm) { go c.Abort(context.Background()) } //nolint:errcheck // see above

// leave is called before a member is destroyed. It reports whether the others are waiting for it to be revoked.
func (s *siblings) leave() (mustRevoke bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members--
	s.destroyed = s.destroyed || !s.aborting
	return !s.destroyed
}

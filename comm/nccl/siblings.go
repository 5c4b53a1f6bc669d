package nccl

import (
	"cmp"
	"sync"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/friend"
)

// siblings are the ranks of one communicator that are in this process.
//
// NCCL ties them together: a revoke returns only once all of them have been
// revoked, so one that was merely destroyed would block it for ever. Hence an
// abort spreads to all, and a rank that closes is only parked until the last one
// does. NCCL frees nothing before then anyway.
type siblings struct {
	mu       sync.Mutex
	members  int // that have not left
	comms    []*comm.Comm
	parked   []Handle
	aborting bool
	setUpErr error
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

// firstSetUpError returns the first error that it has been given. One member's failure makes the others fail, with errors that say less.
func (s *siblings) firstSetUpError(err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setUpErr = cmp.Or(s.setUpErr, err)
	return s.setUpErr
}

// add has c aborted along with the others.
func (s *siblings) add(c *comm.Comm) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.comms = append(s.comms, c); s.aborting {
		friend.Of(c).StartAbort()
	}
}

// abort starts to abort them all. The parked ones are for the caller to abort.
func (s *siblings) abort() (parked []Handle) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.aborting {
		s.aborting = true
		for _, c := range s.comms {
			friend.Of(c).StartAbort()
		}
	}
	parked, s.parked = s.parked, nil
	return parked
}

// park takes over a member that closes, unless an abort has begun. The last
// to close gets all their handles back, to destroy.
func (s *siblings) park(h Handle) (destroy []Handle, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.aborting {
		return nil, false
	}
	s.parked = append(s.parked, h)
	if s.members--; s.members == 0 {
		destroy, s.parked, s.comms = s.parked, nil, nil
	}
	return destroy, true
}

// leave drops a member that is aborted.
func (s *siblings) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.members--; s.members == 0 {
		s.comms = nil
	}
}

// Package turn is a lock that serves its waiters in order, and whose wait can be given up.
// A channel does the same, at several times the cost when nobody waits.
package turn

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	free uint32 = iota
	held
	wanted // held, and there may be waiters; only changed under mu
)

// Lock is free when zero. Any goroutine may unlock it.
type Lock struct {
	state atomic.Uint32

	mu      sync.Mutex
	waiters []chan struct{} // oldest first; to close one hands the lock over
}

// TryLock takes the lock if it is free.
func (l *Lock) TryLock() bool { return l.state.CompareAndSwap(free, held) }

// Wait takes the lock, unless one of the channels is closed first. Either may be nil.
func (l *Lock) Wait(stop, alsoStop <-chan struct{}) bool {
	l.mu.Lock()
	for l.state.Load() != wanted && !l.state.CompareAndSwap(held, wanted) {
		if l.TryLock() {
			l.mu.Unlock()
			return true
		}
	}
	mine := make(chan struct{})
	l.waiters = append(l.waiters, mine)
	l.mu.Unlock()

	select {
	case <-mine:
		return true
	case <-stop:
	case <-alsoStop:
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.waiters, mine)
	if i >= 0 {
		l.waiters = slices.Delete(l.waiters, i, i+1)
	}
	return i < 0
}

// Unlock passes the lock to the oldest waiter, or frees it.
func (l *Lock) Unlock() {
	if l.state.CompareAndSwap(held, free) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.waiters) == 0 {
		l.state.Store(free)
		return
	}
	close(l.waiters[0])
	l.waiters = slices.Delete(l.waiters, 0, 1)
}

// Package latch has a lock for critical sections of a few dozen nanoseconds.
//
// A sync.Mutex costs two locked instructions, which on some processors is half of a
// cache hit. A latch costs one: on amd64 it is released by an ordinary store.
package latch

import (
	"sync"
	"sync/atomic"
	"time"
)

// A waiter looks at the lock ever more rarely, which leaves the holder its cache lines.
// Then it claims the next turn, looks on for a while, and sleeps.
const (
	leastPause  = 1 << 5 // in turns of an empty loop
	mostPause   = 1 << 12
	claimedLook = 32
)

// backstop bounds a sleep. A release reads claimed before its own store need be visible,
// so in principle both sides can miss each other, if the store takes longer than all the looks.
const backstop = 10 * time.Millisecond

// Latch is a mutual exclusion lock that does not starve a waiter. The zero value is unlocked.
type Latch struct {
	held    uint32        // not an atomic.Uint32, whose Store is a locked instruction
	claimed atomic.Bool   // the first waiter is to be next
	queue   sync.Mutex    // held by the first waiter; the others sleep in it
	bell    chan struct{} // made before claimed is first set
	alarm   *time.Timer   // made with bell, and kept so that a wait makes no garbage
}

// Lock waits for the lock.
func (l *Latch) Lock() {
	if l.claimed.Load() || !atomic.CompareAndSwapUint32(&l.held, 0, 1) {
		l.wait()
	}
}

// Unlock releases the lock. It is not inlined, so that no compiler can move the
// caller's reads and writes past the release.
//
//go:noinline
func (l *Latch) Unlock() {
	release(&l.held)
	if l.claimed.Load() {
		l.ring()
	}
}

func (l *Latch) ring() {
	select {
	case l.bell <- struct{}{}:
	default:
	}
}

func (l *Latch) wait() {
	l.queue.Lock()
	defer l.queue.Unlock()
	for pause := leastPause; pause <= mostPause; pause *= 2 {
		if l.takeAfter(pause) {
			return
		}
	}
	if l.bell == nil {
		l.bell, l.alarm = make(chan struct{}, 1), time.NewTimer(backstop)
	}
	l.claimed.Store(true)
	defer l.claimed.Store(false)
	defer l.alarm.Stop()
	for {
		for range claimedLook {
			if l.takeAfter(leastPause) {
				return
			}
		}
		l.alarm.Reset(backstop)
		select {
		case <-l.bell:
		case <-l.alarm.C:
		}
	}
}

func (l *Latch) takeAfter(pause int) bool {
	for ; pause > 0; pause-- { //nolint:revive // the loop is the pause
	}
	return atomic.LoadUint32(&l.held) == 0 && atomic.CompareAndSwapUint32(&l.held, 0, 1)
}

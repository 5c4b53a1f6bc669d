//go:build race

package lockrank

import (
	"bytes"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// To learn which goroutine is running takes microseconds, which is too slow for every cache hit. So
// the holder is recorded for the first uses of each lock, and then for a sample. The interval is a
// prime, so that the sample does not fall on the same step of a loop each time.
const (
	firstUses      = 64
	sampleInterval = 127
)

// Mutex is a lock with a rank. The zero Mutex is unlocked.
type Mutex struct {
	mu      sync.Mutex
	held    bool
	sampled bool // The holder is in holders.
	uses    uint64
}

// holders lists the sampled locks that are held now, in all allocators.
var holders struct {
	count atomic.Int32
	mu    sync.Mutex
	list  []holder
	text  [32]byte // It is the buffer for the first line of a stack trace.
}

type holder struct {
	lock      *Mutex
	rank      Rank
	goroutine uint64
}

// goroutine returns the caller's number, from a stack trace that starts "goroutine 7 [running]". The caller holds holders.mu.
func goroutine() (id uint64) {
	text := holders.text[:runtime.Stack(holders.text[:], false)]
	digits, _, _ := bytes.Cut(text[len("goroutine "):], []byte(" "))
	for _, digit := range digits {
		id = 10*id + uint64(digit-'0')
	}
	return id
}

// holdsFrom reports whether the caller is known to hold a lock of the given rank or a higher one.
func holdsFrom(rank Rank) bool {
	if holders.count.Load() == 0 {
		return false
	}
	holders.mu.Lock()
	defer holders.mu.Unlock()
	self := goroutine()
	return slices.ContainsFunc(holders.list, func(h holder) bool { return h.goroutine == self && h.rank >= rank })
}

// Lock takes the lock, which has the given rank.
func (m *Mutex) Lock(rank Rank) {
	if rank == Allocator && holdsFrom(Allocator) {
		panic("lockrank: an allocator's lock is taken under another lock")
	}
	m.mu.Lock()
	m.held = true
	m.uses++
	m.sampled = m.uses <= firstUses || m.uses%sampleInterval == 0
	if m.sampled {
		holders.mu.Lock()
		defer holders.mu.Unlock()
		holders.list = append(holders.list, holder{m, rank, goroutine()})
		holders.count.Add(1)
	}
}

// Unlock releases the lock.
func (m *Mutex) Unlock() {
	if m.sampled {
		holders.mu.Lock()
		holders.list = slices.DeleteFunc(holders.list, func(h holder) bool { return h.lock == m })
		holders.count.Add(-1)
		holders.mu.Unlock()
	}
	m.held = false
	m.mu.Unlock()
}

// AssertHeld panics if nobody holds the lock. If another goroutine does, the race detector reports this call.
func (m *Mutex) AssertHeld() {
	if !m.held {
		panic("lockrank: a lock that is needed is not held")
	}
}

// AssertNoneHeld panics if the caller is known to hold a lock.
func AssertNoneHeld() {
	if holdsFrom(Allocator) {
		panic("lockrank: a lock is held around a driver call, a wait or a callback")
	}
}

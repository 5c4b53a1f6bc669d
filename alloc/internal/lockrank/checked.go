//go:build race

package lockrank

import "sync"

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
	holder  holder
	uses    uint64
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
		m.holder.add(rank)
	}
}

// Unlock releases the lock.
func (m *Mutex) Unlock() {
	if m.sampled {
		m.holder.remove()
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

//go:build !race

package lockrank

import "sync"

// Mutex is a lock with a rank. The zero Mutex is unlocked.
type Mutex struct{ mu sync.Mutex }

// Lock takes the lock, which has the given rank.
func (m *Mutex) Lock(Rank) { m.mu.Lock() }

// Unlock releases the lock.
func (m *Mutex) Unlock() { m.mu.Unlock() }

// AssertHeld does nothing in this build.
func (m *Mutex) AssertHeld() {}

// AssertNoneHeld does nothing in this build.
func AssertNoneHeld() {}

//go:build race

package lockrank

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// holders lists the sampled locks that are held now, in all allocators.
//
// The list is hidden from the race detector. Its lock would otherwise order goroutines that share
// nothing else, and the detector would miss races between them. So the functions in this file turn
// off the detector's view of synchronization, and are compiled without its checks of memory.
var holders struct {
	count atomic.Int32
	mu    sync.Mutex
	first *holder
	text  [32]byte // It is the buffer for the first line of a stack trace.
}

// holder is the entry of one lock in holders.
type holder struct {
	rank      Rank
	goroutine uint64
	next      *holder
}

// add lists the calling goroutine as the holder of a lock of the given rank.
//
//go:norace
func (h *holder) add(rank Rank) {
	runtime.RaceDisable()
	defer runtime.RaceEnable()
	holders.mu.Lock()
	defer holders.mu.Unlock()
	*h = holder{rank, goroutine(), holders.first}
	holders.first = h
	holders.count.Add(1)
}

// remove undoes add.
//
//go:norace
func (h *holder) remove() {
	runtime.RaceDisable()
	defer runtime.RaceEnable()
	holders.mu.Lock()
	defer holders.mu.Unlock()
	link := &holders.first
	for *link != h {
		link = &(*link).next
	}
	*link = h.next
	h.next = nil
	holders.count.Add(-1)
}

// holdsFrom reports whether the caller is known to hold a lock of the given rank or a higher one.
//
//go:norace
func holdsFrom(rank Rank) bool {
	runtime.RaceDisable()
	defer runtime.RaceEnable()
	if holders.count.Load() == 0 {
		return false
	}
	holders.mu.Lock()
	defer holders.mu.Unlock()
	self := goroutine()
	for h := holders.first; h != nil; h = h.next {
		if h.goroutine == self && h.rank >= rank {
			return true
		}
	}
	return false
}

// goroutine returns the caller's number, from a stack trace that starts "goroutine 7 [running]". The caller holds holders.mu.
//
//go:norace
func goroutine() (id uint64) {
	runtime.Stack(holders.text[:], false)
	for i := len("goroutine "); holders.text[i] != ' '; i++ {
		id = 10*id + uint64(holders.text[i]-'0')
	}
	return id
}

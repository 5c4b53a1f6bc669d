//go:build race

package lockrank

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachBrokenRulePanics(t *testing.T) {
	for _, rank := range []Rank{Allocator, Heap} {
		var held, other Mutex
		held.Lock(rank)
		assert.PanicsWithValue(t, "lockrank: an allocator's lock is taken under another lock", func() { other.Lock(Allocator) })
		assert.PanicsWithValue(t, "lockrank: a lock is held around a driver call, a wait or a callback", AssertNoneHeld)
		held.Unlock()
		assert.PanicsWithValue(t, "lockrank: a lock that is needed is not held", held.AssertHeld)
	}
}

func TestLocksInTheRightOrderDoNotPanic(t *testing.T) {
	var allocator, first, second Mutex
	assert.NotPanics(t, func() {
		allocator.Lock(Allocator)
		first.Lock(Heap)
		second.Lock(Heap)
		allocator.AssertHeld()
		allocator.Unlock()
		first.Unlock()
		second.AssertHeld()
		second.Unlock()
		AssertNoneHeld()
	})
}

func TestTheLocksOfAnotherGoroutineDoNotCount(t *testing.T) {
	var heap, allocator Mutex
	heap.Lock(Heap)
	defer heap.Unlock()
	var group sync.WaitGroup
	group.Go(func() {
		assert.NotPanics(t, func() {
			AssertNoneHeld()
			allocator.Lock(Allocator)
			allocator.Unlock()
		})
	})
	group.Wait()
}

func TestALockThatIsUsedOftenIsStillSampled(t *testing.T) {
	var m Mutex
	noticed := 0
	for range firstUses + 3*sampleInterval {
		m.Lock(Heap)
		if holdsFrom(Allocator) {
			noticed++
		}
		m.Unlock()
	}
	assert.Equal(t, firstUses+3, noticed)
}

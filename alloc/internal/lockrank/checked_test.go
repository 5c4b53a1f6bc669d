//go:build race

package lockrank

import (
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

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

// A race fails the test that has it, so the race is in a child process.
func TestTheChecksHideNoRaceBetweenHoldersOfDifferentLocks(t *testing.T) {
	const inChild = "LOCKRANK_TEST_CHILD"
	if os.Getenv(inChild) == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run="+t.Name())
		child.Env = append(os.Environ(), inChild+"=1", "GORACE=")
		output, _ := child.CombinedOutput() // The child is meant to fail.
		assert.Contains(t, string(output), "DATA RACE")
		return
	}
	var group sync.WaitGroup
	writes := 0
	for i := range 4 {
		group.Go(func() {
			time.Sleep(time.Duration(i) * 20 * time.Millisecond) // The goroutines take turns, with nothing to order them.
			var own Mutex
			own.Lock(Heap)
			writes++
			own.Unlock()
		})
	}
	group.Wait()
}

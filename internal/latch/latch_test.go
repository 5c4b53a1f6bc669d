package latch

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestItExcludes(t *testing.T) {
	const goroutines, turns = 8, 50_000
	var l Latch
	var counts [24]int // over several cache lines
	var all sync.WaitGroup
	for range goroutines {
		all.Go(func() {
			for turn := range turns {
				l.Lock()
				for i := range counts {
					counts[i]++
				}
				if turn%1000 == 0 {
					runtime.Gosched() // so that waiters get as far as sleeping
				}
				l.Unlock()
			}
		})
	}
	all.Wait()
	for _, count := range counts {
		assert.Equal(t, goroutines*turns, count)
	}
}

func TestAWaiterThatHasClaimedItIsNext(t *testing.T) {
	var l Latch
	var served atomic.Bool
	var waiter sync.WaitGroup
	l.Lock()
	waiter.Go(func() {
		l.Lock()
		served.Store(true)
		l.Unlock()
	})
	for !l.claimed.Load() {
		runtime.Gosched()
	}
	l.Unlock()
	l.Lock()
	assert.True(t, served.Load())
	l.Unlock()
	waiter.Wait()
	assert.False(t, l.claimed.Load())
}

func TestAReleaseRingsForTheClaimant(t *testing.T) {
	l := Latch{bell: make(chan struct{}, 1)}
	l.Lock()
	l.Unlock() //nolint:staticcheck // the release is what is tested
	assert.Empty(t, l.bell)
	l.Lock()
	l.claimed.Store(true)
	l.Unlock()
	assert.Len(t, l.bell, 1)
}

func TestSleepingMakesNoGarbage(t *testing.T) {
	var l Latch
	held, done := make(chan struct{}), make(chan struct{})
	defer close(held)
	go func() {
		for range held {
			l.Lock()
			l.Unlock() //nolint:staticcheck // the wait is what is tested
			done <- struct{}{}
		}
	}()
	// AllocsPerRun leaves one processor, so the waiter sleeps before the holder runs again.
	assert.Zero(t, testing.AllocsPerRun(20, func() {
		l.Lock()
		held <- struct{}{}
		for !l.claimed.Load() {
			runtime.Gosched()
		}
		l.Unlock()
		<-done
	}))
}

func BenchmarkLatch(b *testing.B) {
	var l Latch
	for b.Loop() {
		l.Lock()
		l.Unlock() //nolint:staticcheck // the lock is what is timed
	}
}

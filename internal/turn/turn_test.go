package turn

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (l *Lock) awaitWaiters(n int) {
	for waiting := -1; waiting != n; runtime.Gosched() {
		l.mu.Lock()
		waiting = len(l.waiters)
		l.mu.Unlock()
	}
}

func TestWaitersAreServedInOrderUnlessTheyLeave(t *testing.T) {
	var l Lock
	require.True(t, l.TryLock())
	var served []int
	var wg sync.WaitGroup
	leave := make(chan struct{})
	for i, stop := range []chan struct{}{nil, leave, nil, nil} {
		wg.Go(func() {
			if l.Wait(nil, stop) {
				served = append(served, i)
				l.Unlock()
			}
		})
		l.awaitWaiters(i + 1)
	}
	close(leave)
	l.awaitWaiters(3)
	assert.False(t, l.TryLock())
	l.Unlock()
	wg.Wait()
	assert.Equal(t, []int{0, 2, 3}, served)
	assert.True(t, l.TryLock())
}

func TestOneHoldsItWhileOthersGiveUp(t *testing.T) {
	var l Lock
	var wg sync.WaitGroup
	closed := make(chan struct{})
	close(closed)
	total, counts := 0, make([]int, 4)
	for i, stop := range []chan struct{}{nil, nil, closed, closed} {
		wg.Go(func() {
			for range 5000 {
				if l.TryLock() || l.Wait(stop, nil) {
					before := total
					runtime.Gosched()
					total, counts[i] = before+1, counts[i]+1
					l.Unlock()
				}
			}
		})
	}
	wg.Wait()
	assert.Equal(t, 10000+counts[2]+counts[3], total)
	assert.True(t, l.TryLock())
}

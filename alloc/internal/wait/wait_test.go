package wait

import (
	"errors"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func TestBlockersKeepEachNameOnceAndTheFirstFailure(t *testing.T) {
	first := errors.New("first")
	var b Blockers
	b.Add(Blockers{Failure: first})
	assert.False(t, b.Waiting, "a failure is not worth waiting for")
	b.AddStream(1)
	b.AddHolder("a")
	b.Add(Blockers{Streams: []device.StreamID{2, 1}, Holders: []string{"a", "b"}, Failure: errors.New("second")})
	assert.Equal(t, Blockers{[]device.StreamID{1, 2}, []string{"a", "b"}, true, first}, b)
	for id := range device.StreamID(1000) {
		b.AddStream(id)
	}
	assert.Len(t, b.Streams, mostNamed)
}

func TestUntilReturnsWhatTheLastLookFound(t *testing.T) {
	looks := 0
	blockedTwice := func(found *Blockers) {
		looks++
		if looks <= 2 {
			found.AddHolder("a")
		}
	}
	assert.Equal(t, Blockers{Holders: []string{"a"}, Waiting: true}, Until(Once, blockedTwice))
	assert.Equal(t, 1, looks)
	assert.Zero(t, Until(t.Context(), blockedTwice))
	assert.Equal(t, 3, looks)
}

var someTime = time.Unix(1e9, 0)

func TestPatienceGrowsAsMemoryFills(t *testing.T) {
	for full, want := range map[float64]time.Duration{0: 100 * time.Millisecond, 0.5: 500 * time.Millisecond, 1: time.Second, 1.5: time.Second} {
		assert.Equal(t, want, new(Backoff).Patience(someTime, time.Second, full), full)
	}
}

func TestTheLongestPatienceDoesNotOverflow(t *testing.T) {
	const forever = time.Duration(math.MaxInt64)
	assert.Equal(t, forever, new(Backoff).Patience(someTime, forever, 1))
}

func TestPausesDoubleUntilThereHasBeenALongCalm(t *testing.T) {
	var b Backoff
	now := someTime
	for _, c := range []struct{ calm, pause time.Duration }{ // These are in seconds.
		{0, 2}, {0, 4}, {8 * 4, 8}, {0, 16}, {0, 32}, {0, 64}, {0, 128}, {0, 128}, {8*128 + 1, 2},
	} {
		now = now.Add(c.calm * time.Second)
		b.RanOut(now, time.Second)
		now = now.Add(c.pause * time.Second)
		require.Zero(t, b.Patience(now.Add(-1), time.Second, 1), c)
		require.Equal(t, time.Second, b.Patience(now, time.Second, 1), c)
	}
}

func TestOnlyCallsThatBeganEarlierAreWaitedFor(t *testing.T) {
	var calls Calls
	first, second := calls.Begin(), calls.Begin()
	mark := calls.Next()
	later := calls.Begin()
	calls.End(first)
	assert.True(t, calls.AnyBefore(mark))
	calls.End(second)
	assert.False(t, calls.AnyBefore(mark))
	assert.True(t, calls.AnyBefore(calls.Next()))
	calls.End(later)
	assert.False(t, calls.AnyBefore(calls.Next()))
}

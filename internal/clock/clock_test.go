package clock

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The readings of a counter of 2 GHz.
const (
	someTicks = uint64(1) << 50
	someTime  = int64(1) << 60
)

func steadyClock(t *testing.T) *Quick {
	q := new(Quick)
	for i := int64(-2); i <= 0; i++ {
		assert.False(t, q.steady, "before two spans agree")
		at := someTicks + uint64(i*span)
		q.set(at, at+100, someTime+i*span/2)
	}
	require.True(t, q.steady)
	return q
}

func TestItEstimatesWithinOneSpan(t *testing.T) {
	q := steadyClock(t)
	got, ok := q.estimate(someTicks + 1000)
	assert.True(t, ok)
	assert.Equal(t, someTime+500, got)
	for _, now := range []uint64{someTicks + span, someTicks - 1} {
		_, ok = q.estimate(now)
		assert.False(t, ok)
	}
}

func TestItDistrustsTheCounter(t *testing.T) {
	const next = someTicks + span
	for name, c := range map[string]struct {
		before, after uint64
		unixNano      int64
	}{
		"its rate changes":           {next, next + 100, someTime + span*51/100},
		"it runs backwards":          {someTicks - span, someTicks - span + 100, someTime + span/2},
		"the reading is interrupted": {next, next + sharpest, someTime + span/2},
		"time stands still":          {next, next + 100, someTime},
		"the time is set back":       {next, next + 100, someTime - int64(time.Hour)},
	} {
		q := steadyClock(t)
		assert.Equal(t, c.unixNano, q.set(c.before, c.after, c.unixNano), name)
		_, ok := q.estimate(c.after)
		assert.False(t, ok, name)
	}
}

func TestAReadingDoesNotUndoAnEstimate(t *testing.T) {
	q := steadyClock(t)
	ahead, _ := q.estimate(someTicks + span - 2)
	assert.Equal(t, ahead, q.set(someTicks+span, someTicks+span+100, someTime+span/2-300))
}

func TestItTellsTheTimeOfDay(t *testing.T) {
	const slack = 5 * time.Millisecond // beyond the worst estimate
	w, q := NewWall(), new(Quick)
	for range 200_000 {
		before := w.UnixNano()
		got := q.UnixNano(w)
		if after := w.UnixNano(); got < before-int64(slack) || got > after+int64(slack) {
			t.Fatalf("%d is not between %d and %d", got, before, after)
		}
	}
	before := time.Now()
	got := time.Unix(0, w.UnixNano())
	assert.WithinRange(t, got, before.Add(-time.Second), time.Now().Add(time.Second))
}

func BenchmarkWall(b *testing.B) {
	w := NewWall()
	for b.Loop() {
		w.UnixNano()
	}
}

func BenchmarkQuick(b *testing.B) {
	w, q := NewWall(), new(Quick)
	for b.Loop() {
		q.UnixNano(w)
	}
}

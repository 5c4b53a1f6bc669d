// Package clock tells the time of day for less than time.Now, which costs more than a cache hit.
package clock

import (
	"math"
	"sync/atomic"
	"time"
)

// Wall reads the monotonic clock alone, which halves the cost, and is set again each second.
// It is safe for concurrent use.
type Wall struct {
	start  time.Time
	offset atomic.Int64 // from the time since start to Unix nanoseconds
	due    atomic.Int64 // the time since start at which it is next set
}

// NewWall returns a clock.
func NewWall() *Wall { return &Wall{start: time.Now()} }

// UnixNano returns the time.
func (w *Wall) UnixNano() int64 {
	since := int64(time.Since(w.start))
	if since >= w.due.Load() {
		now := time.Now()
		since = int64(now.Sub(w.start))
		w.offset.Store(now.UnixNano() - since)
		w.due.Store(since + int64(time.Second))
	}
	return since + w.offset.Load()
}

const (
	span      = 1 << 21 // ticks that one reading of the Wall serves: about a millisecond
	sharpest  = 1 << 12 // the most ticks that such a reading may take
	tolerance = 0.001   // between the rates of two spans
)

// Quick reads a Wall about once a millisecond, and goes by the processor's counter of cycles
// in between, for as long as that keeps a steady rate. It is then right to about a microsecond.
// It is not safe for concurrent use. The zero value is ready.
type Quick struct {
	ticks    uint64 // at the last reading
	unixNano int64
	rate     float64 // nanoseconds a tick, up to that reading
	steady   bool
	latest   int64 // that it has told since
}

// UnixNano returns the time.
func (q *Quick) UnixNano(w *Wall) int64 {
	if !haveTicks {
		return w.UnixNano()
	}
	now := ticks()
	if unixNano, ok := q.estimate(now); ok {
		return unixNano
	}
	unixNano := w.UnixNano()
	if now-q.ticks < span {
		return unixNano
	}
	return q.set(now, ticks(), unixNano)
}

// estimate refuses a counter that has run backwards too, as it may between processors.
func (q *Quick) estimate(now uint64) (unixNano int64, ok bool) {
	passed := now - q.ticks
	if !q.steady || passed >= span {
		return 0, false
	}
	q.latest = max(q.latest, q.unixNano+int64(float64(int64(passed))*q.rate))
	return q.latest, true
}

// set takes in a reading of the Wall that was made between two of the counter, and returns the time to tell.
func (q *Quick) set(before, after uint64, unixNano int64) int64 {
	rate := float64(unixNano-q.unixNano) / float64(before-q.ticks)
	q.steady = after-before < sharpest && math.Abs(rate-q.rate) < tolerance*rate
	// An estimate may have been a little ahead. Only a Wall that has been set back makes the time fall.
	if q.latest < unixNano || q.latest > unixNano+int64(time.Millisecond) {
		q.latest = unixNano
	}
	q.ticks, q.unixNano, q.rate = before, unixNano, rate
	return q.latest
}

package history

import (
	"sync/atomic"
	"time"
)

// clock tells the time of day from the monotonic clock alone, which costs half as much as time.Now.
// It looks at the wall clock once a second, to follow a change of the system's time. It is safe for concurrent use.
type clock struct {
	start  time.Time
	offset atomic.Int64 // This turns the nanoseconds since start into Unix nanoseconds.
	due    atomic.Int64 // At so many nanoseconds since start, the offset is worked out again.
}

func newClock() *clock { return &clock{start: time.Now()} }

func (c *clock) unixMicro() int64 {
	since := int64(time.Since(c.start))
	if since >= c.due.Load() {
		now := time.Now()
		since = int64(now.Sub(c.start))
		c.offset.Store(now.UnixNano() - since)
		c.due.Store(since + int64(time.Second))
	}
	return (since + c.offset.Load()) / int64(time.Microsecond)
}

package wait

import "time"

const (
	// After a wait has run out there is none for twice its length, so that at most a third of
	// the time goes into waits in vain. Each further one doubles the pause, until that part is under 1%.
	shortestPause = 2
	// longestPause is the longest pause, as a multiple of the wait that ran out.
	longestPause = 128
	// leastPatience is the part of the longest wait that is made while memory is plentiful. By default that is 100 ms, about one
	// step of a small model, which is how far its host runs ahead. A large model takes longer steps, and fills the device.
	leastPatience = 0.1
	// calmPauses is how many pauses must pass without a failure before the next pause is the shortest
	// again. One wait that ends well proves nothing, because it may have been for another stream.
	calmPauses = 8
)

// Backoff suspends the waits that only save memory, after one of them has run out.
// The caller tells it the time. The zero Backoff allows waits.
type Backoff struct {
	until  time.Time
	pause  time.Duration
	factor time.Duration
}

// Patience returns how long a wait may take now, given how full memory is, from 0 to 1. The wait grows in proportion,
// because what it saves matters little while there is plenty, and is released anyway if memory ever runs out.
func (b *Backoff) Patience(now time.Time, longest time.Duration, full float64) time.Duration {
	if now.Before(b.until) {
		return 0
	}
	if full >= 1 { // The largest Duration would overflow on its way back from a float.
		return longest
	}
	return time.Duration(float64(longest) * max(full, leastPatience))
}

// RanOut records that a wait of the given length has ended in vain.
func (b *Backoff) RanOut(now time.Time, length time.Duration) {
	if now.Sub(b.until)/calmPauses > b.pause {
		b.factor = 0
	}
	b.factor = min(max(2*b.factor, shortestPause), longestPause)
	b.pause = b.factor * length
	b.until = now.Add(b.pause)
}

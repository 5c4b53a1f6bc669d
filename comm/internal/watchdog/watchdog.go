// Package watchdog decides when a group has made no progress for as long as its timeout.
//
// Work has the whole timeout from when it is the group's oldest, and from when any work that it
// waits for on the device last ended. So a long queue that keeps moving does not time out.
package watchdog

import "time"

const (
	slowestTick = 50 * time.Millisecond
	// LongestSample is how long the group may take over a [Sample].
	LongestSample = 100 * time.Millisecond
	// longestGap is the most time that counts between two checks. In any more, the
	// process was stopped, and so perhaps were the peers that its work waits for.
	longestGap = slowestTick + LongestSample
)

// Sample is a group at one moment.
type Sample struct {
	// Oldest tells the group's oldest unfinished work from any other. It is 0 if there is none, and the next two fields then mean nothing.
	Oldest  uint64
	Issued  time.Time
	Ordered bool // The work waits for the earlier work of the device's other groups.

	DeviceEnded uint64 // This counts the ordered work that has ended on the device.
	Listed      uint64 // This counts the work that the group has issued.
	Waiting     bool   // A caller is waiting for its turn to issue work.
}

// Verdict is what has timed out.
type Verdict uint8

// The verdicts.
const (
	Healthy Verdict = iota
	OldestWork
	WaitingCaller
)

// Watchdog remembers when one group last made progress. It is for one goroutine.
type Watchdog struct {
	timeout      time.Duration
	last         Sample
	checked      time.Time
	oldestSince  time.Time // The timeout of the oldest work began then.
	waitingSince time.Time // Callers have been waiting since then, and no work has been issued.
}

// New returns a watchdog for a group that has no work yet.
func New(timeout time.Duration, now time.Time) *Watchdog {
	return &Watchdog{timeout: timeout, checked: now, waitingSince: now}
}

// Check takes in a sample.
func (w *Watchdog) Check(s Sample, now time.Time) Verdict {
	before := w.checked
	if stopped := now.Sub(before) - longestGap; stopped > 0 {
		before = before.Add(stopped)
		w.oldestSince = w.oldestSince.Add(stopped)
		w.waitingSince = w.waitingSince.Add(stopped)
	}
	switch isNew := s.Oldest != w.last.Oldest; {
	case isNew && s.Issued.After(before):
		w.oldestSince = s.Issued
	case isNew, s.Ordered && s.DeviceEnded != w.last.DeviceEnded: // Later work cannot end before the oldest, so earlier work has.
		w.oldestSince = now
	}
	if s.Listed != w.last.Listed || !s.Waiting || s.Oldest != 0 {
		w.waitingSince = now
	}
	w.last, w.checked = s, now
	switch {
	case s.Oldest != 0 && now.Sub(w.oldestSince) >= w.timeout:
		return OldestWork
	case now.Sub(w.waitingSince) >= w.timeout:
		return WaitingCaller
	}
	return Healthy
}

// Interval returns how long to wait before the next check.
func (w *Watchdog) Interval(now time.Time) time.Duration {
	tick := min(w.timeout/32, slowestTick)
	if left := w.timeout - now.Sub(w.oldestSince); w.last.Oldest != 0 && left > 0 {
		tick = min(tick, left)
	}
	return max(tick, time.Millisecond)
}

package perfetto

import (
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// nanos is a time in the output. It starts near 0, since readers hold times as doubles.
type nanos int64

const (
	microsecond nanos = 1000
	// longest is the most microseconds that count, some 70 years, so that a wild time cannot overflow.
	longest = 1 << 51
)

// clock turns the times of a file into those of the output.
type clock struct {
	origin int64 // the earliest Unix microsecond of any device, and 0 if there are no times
}

func newClock(snap *snapshot.Snapshot) (c clock) {
	see := func(unixMicro int64) {
		if unixMicro > 0 && (c.origin == 0 || unixMicro < c.origin) {
			c.origin = unixMicro
		}
	}
	for _, t := range snap.Traces {
		for i := range t.Events {
			if t.Events[i].UnixMicro > 0 { // the first, since a later one that is earlier is moved
				see(t.Events[i].UnixMicro)
				break
			}
		}
	}
	for _, a := range snap.Annotations {
		see(a.UnixMicro)
	}
	return c
}

// at leaves a microsecond before the origin, for the state in which the trace begins.
func (c clock) at(unixMicro int64) nanos {
	return microsecond * nanos(1+min(max(unixMicro, c.origin)-c.origin, longest))
}

// moments returns a time for each moment of t, and one for the end. Each is later than the last.
func (c clock) moments(t *timeline.Timeline) []nanos {
	times := make([]nanos, 1, t.Now()+2)
	for i := range t.Events {
		if at := t.Events[i].UnixMicro; at > 0 {
			times = append(times, max(c.at(at), times[i]+1))
		} else {
			times = append(times, times[i]+microsecond)
		}
	}
	last := times[len(times)-1]
	return append(times, last+microsecond, last+2*microsecond)
}

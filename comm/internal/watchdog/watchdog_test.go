package watchdog

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWhenAGroupTimesOut(t *testing.T) {
	const timeout, tick = 10 * slowestTick, slowestTick
	start := time.Unix(0, 0)
	for name, c := range map[string]struct {
		sample  func(n uint64) Sample
		stopped time.Duration // The process is stopped for this long before the third check.
		want    Verdict
		after   uint64 // This many checks are healthy.
	}{
		"no work":                    {sample: func(uint64) Sample { return Sample{} }},
		"work that never ends":       {sample: func(uint64) Sample { return Sample{Oldest: 1, Issued: start.Add(1)} }, want: OldestWork, after: 10},
		"a queue that moves":         {sample: func(n uint64) Sample { return Sample{Oldest: 1 + n/9} }},
		"behind a queue that moves":  {sample: func(n uint64) Sample { return Sample{Oldest: 1, Ordered: true, DeviceEnded: n / 9} }},
		"beside a queue that moves":  {sample: func(n uint64) Sample { return Sample{Oldest: 1, DeviceEnded: n} }, want: OldestWork, after: 10},
		"a stop counts only briefly": {sample: func(uint64) Sample { return Sample{Oldest: 1} }, stopped: time.Hour, want: OldestWork, after: 8},
		"a caller without a turn":    {sample: func(uint64) Sample { return Sample{Waiting: true} }, want: WaitingCaller, after: 9},
		"callers that take turns":    {sample: func(n uint64) Sample { return Sample{Waiting: true, Listed: n} }},
	} {
		w, now, got, healthy := New(timeout, start), start, Healthy, uint64(0)
		for ; healthy < 100; healthy++ {
			if now = now.Add(tick); healthy == 2 {
				now = now.Add(c.stopped)
			}
			if got = w.Check(c.sample(healthy), now); got != Healthy {
				assert.Equal(t, c.after, healthy, name)
				break
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}

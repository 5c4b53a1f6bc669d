package oom

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func TestWhetherAHandlerIsCalledASecondTime(t *testing.T) {
	var start time.Time
	for _, c := range []struct {
		name  string
		next  Failure
		after time.Duration
		want  bool
	}{
		{"nothing has changed", Failure{Allocated: 100}, 0, false},
		{"the allocated bytes have fallen", Failure{Allocated: 99}, time.Hour, true},
		{"the limit has changed", Failure{Allocated: 100, Limit: 1}, time.Hour, true},
		{"others have taken what was freed", Failure{Allocated: 100, Frees: 1}, time.Minute - 1, true},
		{"that has gone on until the timeout", Failure{Allocated: 100, Frees: 1}, time.Minute, false},
	} {
		p := Progress{Timeout: time.Minute}
		require.True(t, p.AllowsCall(Failure{Allocated: 100}, start))
		assert.Equal(t, c.want, p.AllowsCall(c.next, start.Add(c.after)), c.name)
	}
}

// The bytes go up and down, and only a new low is progress.
func TestLostRacesAreBoundedBetweenTwoLows(t *testing.T) {
	p := Progress{Timeout: time.Minute}
	for _, low := range []device.Size{100, 99} {
		for races := range int64(MostRaces + 1) {
			f := Failure{Allocated: low + device.Size(races%2), Frees: races}
			require.Equal(t, races < MostRaces, p.AllowsCall(f, time.Time{}), races)
		}
	}
}

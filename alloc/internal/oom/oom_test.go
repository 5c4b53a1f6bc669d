package oom

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func TestTheReasonForBeingFiftyBytesShort(t *testing.T) {
	for _, c := range []struct {
		name     string
		segments []Segment
		want     Reason
	}{
		{"the unused bytes are too few", []Segment{{Size: 100, Allocated: 51}}, Full},
		{"they are just enough", []Segment{{Size: 100, Allocated: 50}}, Fragmented},
		{"causes add up, and the largest is named", []Segment{{Size: 100, Allocated: 50, Pending: 30}}, PendingFrees},
		{"an idle segment is held up", []Segment{{Size: 60, HeldUp: true}, {Size: 100, Allocated: 50}}, PendingFrees},
		{"another pool keeps a cache", []Segment{{Size: 100, Allocated: 10, Pending: 60, OtherPool: true}}, OtherPools},
		{"only another pool's live blocks explain it", []Segment{{Size: 40, Allocated: 40, OtherPool: true}, {Size: 20, Allocated: 10}}, OtherPools},
		{"such blocks count last", []Segment{{Size: 900, Allocated: 900, OtherPool: true}, {Size: 100, Allocated: 50}}, Fragmented},
	} {
		var b Blame
		for _, s := range c.segments {
			b.Add(s)
		}
		assert.Equal(t, c.want, b.Reason(50), c.name)
	}
}

func TestBlameSumsTheBlocksOfAllPools(t *testing.T) {
	var b Blame
	b.Add(Segment{Size: 100, Allocated: 10, Pending: 1})
	b.Add(Segment{Size: 100, Allocated: 20, Pending: 2, OtherPool: true})
	assert.EqualValues(t, 30, b.Allocated)
	assert.EqualValues(t, 3, b.Pending)
}

// Of a capacity of 6400 bytes, 300 are taken outside the allocator. A context is assumed to need 100.
func TestHowMuchIsBlamedOnOtherProcesses(t *testing.T) {
	for _, c := range []struct {
		name      string
		processes []device.Process
		known     bool
		want      device.Size
	}{
		{"the processes are unknown", nil, false, 200},
		{"there are none", nil, true, 0},
		{"they say what they use", []device.Process{{Used: 30}, {Used: 40}}, true, 70},
		{"they do not say", []device.Process{{PID: 1}}, true, 200},
		{"they claim more than is taken", []device.Process{{Used: 999}}, true, 300},
	} {
		var b Blame
		b.AddOutside(300, 6400, c.processes, c.known)
		assert.Equal(t, Full, b.Reason(c.want+1), c.name)
		assert.Equal(t, c.want > 0, b.Reason(c.want) == OtherProcesses, c.name)
	}
}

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

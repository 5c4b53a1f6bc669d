package job

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
)

func TestAnnounceWaitsForFollowers(t *testing.T) {
	t.Parallel()
	jobs, members := start(t, 4), []int{0, 1, 2}
	notice := comm.PeerError{Member: 1, Fault: true, Reason: strings.Repeat("x", 2*maxReason)}
	var calls atomic.Int32
	count := func(comm.PeerError) {
		time.Sleep(10 * time.Millisecond)
		calls.Add(1)
	}
	jobs[0].Follow("group", members, count)
	jobs[2].Follow("group", members, count)
	jobs[1].Follow("group", members, count)   // its own
	jobs[0].Follow("other", members, count)   // another group
	jobs[0].Follow("group", members, count)() // stopped
	jobs[3].Follow("group", []int{1, 3}, count)
	for range 2 {
		jobs[1].Announce(bounded(t), "group", members, notice)
		assert.EqualValues(t, 2, calls.Load())
	}
	notice.Reason = notice.Reason[:maxReason]
	assert.Equal(t, notice, receive(t, follow(jobs[2], members...)), "one that follows later")
	for _, j := range jobs {
		require.NoError(t, j.Close())
	}
	assert.EqualValues(t, 2, calls.Load())
}

func TestThoseWhoLeaveHaveNotDied(t *testing.T) {
	t.Parallel()
	jobs := start(t, 20)
	all := jobs[0].everyone()
	before := follow(jobs[5], all...)
	var closes []func() (int, error)
	for r, j := range jobs {
		if r != 5 && r != 4 {
			closes = append(closes, soon(func() (int, error) { return r, j.Close() }))
		}
	}
	results(t, closes)
	jobs[4].halt()
	assert.Equal(t, deathOf(4), receive(t, before))
	assert.Equal(t, deathOf(4), receive(t, follow(jobs[5], all...)))
	jobs[5].Announce(bounded(t), "group", all, comm.PeerError{})
}

func TestDeathsReachThoseWhoDoNotWatch(t *testing.T) {
	t.Parallel()
	jobs := start(t, 24)
	ended := follow(jobs[0], 0, 15)
	jobs[16].halt()
	until(t, jobs[0], func() bool { return jobs[0].fates[16] == died })
	jobs[15].halt()
	assert.Equal(t, deathOf(15), receive(t, ended))

	ended = follow(jobs[0], 0, 23)
	for _, j := range jobs[1:] { // its watchers first
		j.cancelAlive()
	}
	assert.Equal(t, deathOf(23), receive(t, ended))
}

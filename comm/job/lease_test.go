package job

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

func untilLeased(t *testing.T, j *Job, members ...int) {
	t.Helper()
	for ctx := bounded(t); ; time.Sleep(time.Millisecond) {
		ok, err := j.Leased(members)
		require.NoError(t, err)
		if ok {
			return
		}
		require.NoError(t, ctx.Err(), "no lease")
	}
}

func refusesLease(t *testing.T, j *Job, members ...int) {
	t.Helper()
	ok, err := j.Leased(members)
	require.NoError(t, err)
	require.False(t, ok)
}

func TestALeaseMakesNoGarbageAndNoTraffic(t *testing.T) {
	jobs, network := startWithCuts(t, 4)
	j, members := jobs[2], []int{3, 0, 2, 1}
	refusesLease(t, j, members...)
	untilLeased(t, j, members...)
	require.Eventually(t, func() (idle bool) {
		j.locked(func() { idle = len(j.leases.renewals) == 0 })
		return idle
	}, time.Minute, time.Millisecond)
	j.locked(func() { // so that the lease does not run out on a slow machine
		for r := range j.leases.covered {
			j.leases.covered[r] += forever
		}
	})
	dials := network.dials.Load()
	assert.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = j.Leased(members) }))
	assert.Equal(t, dials, network.dials.Load())
}

func TestNoLeaseOutlastsTheAnnounceOfARankThatIsCutOff(t *testing.T) {
	t.Parallel()
	for _, announcer := range []int{0, 2} { // the collector, and another
		jobs, network := startWithCuts(t, 3)
		ended := follow(jobs[1], 0, 1, 2)
		untilLeased(t, jobs[1], 0, 1, 2)
		network.isolate(announcer)
		notice := comm.PeerError{Member: announcer}
		jobs[announcer].Announce(t.Context(), "group", []int{0, 1, 2}, notice)
		refusesLease(t, jobs[1], 0, 1, 2)
		untilLeased(t, jobs[1], 1, 2-announcer)

		network.isolate()
		untilLeased(t, jobs[1], 0, 1, 2)
		require.Len(t, ended, 1)
		assert.Equal(t, notice, <-ended)
	}
}

// owe makes it so that j has announced to rank, which the notice never reaches.
func owe(j *Job, rank int, notice comm.PeerError) {
	j.locked(func() {
		j.deliveries[&delivery{announcement{digestOf("group"), notice}, map[int]bool{rank: true}}] = struct{}{}
	})
}

func TestTheKeeperPassesOnNoPromiseToARankThatLacksANotice(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	notice := comm.PeerError{Member: 3}
	owe(jobs[3], 1, notice)
	ended := follow(jobs[1], 0, 1, 2, 3)
	untilLeased(t, jobs[2], 0, 1, 2, 3)
	assert.Contains(t, jobs[1].renewOnce([]int{0, 1, 2, 3}), 3)
	refusesLease(t, jobs[1], 0, 1, 2, 3)

	require.NoError(t, jobs[3].Close())
	untilLeased(t, jobs[1], 0, 1, 2, 3)
	require.Len(t, ended, 1, "the leave message carries the notice")
	assert.Equal(t, notice, <-ended)
}

func TestThereIsNoLeaseWhileAFollowerIsBeingTold(t *testing.T) {
	t.Parallel()
	jobs := start(t, 2)
	jobs[0].Announce(bounded(t), "group", []int{0, 1}, comm.PeerError{})
	untilLeased(t, jobs[1], 0, 1)
	release := make(chan struct{})
	defer close(release)
	jobs[1].Follow("group", []int{0, 1}, func(comm.PeerError) { <-release })
	refusesLease(t, jobs[1], 0, 1)
}

func TestAStoppedRankHearsTheNoticeBeforeItHoldsALease(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 3, 0)
	sleeper := processes[0]
	sleeper.say(t, "lease")
	require.Equal(t, "false <nil>", sleeper.line(t))
	sleeper.stop(t)
	sleeper.say(t, "lease")
	jobs[0].Announce(t.Context(), "group", []int{0, 1, 2}, comm.PeerError{})
	untilLeased(t, jobs[1], 1, 2)
	require.NoError(t, sleeper.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, "true <nil>", sleeper.line(t))
}

func TestAMemberThatKeepsALeaseFromBeingRenewedIsReported(t *testing.T) {
	t.Parallel()
	for _, silent := range []int{0, 2} {
		jobs, network := startWithCuts(t, 3)
		j := jobs[1]
		j.locked(func() { j.silenceLimit = 2 * time.Second })
		ended := follow(j, 0, 1, 2)
		network.isolate(silent)
		refusesLease(t, j, 0, 1, 2)
		assert.Equal(t, unreachable.notice(silent), receive(t, ended))
		network.isolate()
		allGet(t, []int{0, 1, 2}, majoritySoon(bounded(t), jobs, forever))
	}
}

func TestLeasesOfRanksThatAreGone(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	require.NoError(t, jobs[0].Close())
	untilLeased(t, jobs[2], 0, 1, 2, 3)
	_, err := jobs[0].Leased([]int{0, 1})
	assert.ErrorIs(t, err, ErrClosed)

	ended := follow(jobs[3], 1, 3)
	jobs[1].halt()
	death := receive(t, ended)
	_, err = jobs[3].Leased([]int{1, 3})
	assert.Equal(t, &death, err)
	untilLeased(t, jobs[3], 2, 3)
	_, err = jobs[3].Leased([]int{3, 4})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestNoLeaseCoversARankThatLeftWithAGroupOpen(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	follow(jobs[1], 0, 1)
	stop := jobs[2].Follow("group", []int{0, 2}, func(comm.PeerError) {})
	stop()
	require.NoError(t, jobs[1].Close())
	require.NoError(t, jobs[2].Close())
	until(t, jobs[0], func() bool { return jobs[0].fates[1] == left && jobs[0].fates[2] == left })

	leased, err := jobs[0].Leased([]int{0, 1})
	assert.False(t, leased)
	assert.EqualError(t, err, "rank 1 has aborted: it has closed its job before its groups")
	untilLeased(t, jobs[0], 0, 2)
}

func TestAnnounceAfterCloseStillTells(t *testing.T) {
	t.Parallel()
	jobs := start(t, 2)
	ended := follow(jobs[1], 0, 1)
	require.NoError(t, jobs[0].Close())
	jobs[0].Announce(t.Context(), "group", []int{0, 1}, comm.PeerError{})
	assert.Equal(t, comm.PeerError{}, receive(t, ended))
}

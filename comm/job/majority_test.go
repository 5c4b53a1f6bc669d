package job

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
)

var majorityMeeting = meetingID{Key: digestOf("key")}

// majoritySoon has these ranks come to the majority meeting of the whole job.
func majoritySoon(ctx context.Context, jobs []*Job, patience time.Duration) (waits []func() ([]int, error)) {
	for _, j := range jobs {
		waits = append(waits, soon(func() ([]int, error) { return j.MeetMajority(ctx, "key", j.everyone(), patience) }))
	}
	return waits
}

// majorityOf is majoritySoon for ranks that ask again until they are enough, as they may have to on a busy machine.
func majorityOf(ctx context.Context, jobs []*Job) (waits []func() ([]int, error)) {
	for _, j := range jobs {
		waits = append(waits, soon(func() ([]int, error) {
			for {
				ranks, err := j.MeetMajority(ctx, "key", j.everyone(), time.Second)
				if !errors.Is(err, comm.ErrNoMajority) {
					return ranks, err
				}
			}
		}))
	}
	return waits
}

func allFail(t *testing.T, want error, waits []func() ([]int, error)) {
	t.Helper()
	for _, wait := range waits {
		_, err := wait()
		assert.ErrorIs(t, err, want)
	}
}

func without(jobs []*Job, rank int) []*Job { return slices.Delete(slices.Clone(jobs), rank, rank+1) }

func TestAnImpatientRankSpoilsNothing(t *testing.T) {
	t.Parallel()
	for _, hasty := range []int{0, 3} {
		jobs := start(t, 4)
		for range 2 {
			allFail(t, comm.ErrNoMajority, majoritySoon(bounded(t), jobs[hasty:hasty+1], time.Millisecond))
		}
		others := slices.Delete([]int{0, 1, 2, 3}, hasty, hasty+1)
		allGet(t, others, majorityOf(bounded(t), without(jobs, hasty)))
		allFail(t, ErrLate, majoritySoon(bounded(t), jobs[hasty:hasty+1], forever))
		allGet(t, others, majoritySoon(bounded(t), without(jobs, hasty), forever))
	}
}

func TestHalfIsNoMajorityAndMayComeAgain(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	allFail(t, comm.ErrNoMajority, majoritySoon(bounded(t), jobs[1:3], 10*time.Millisecond))
	allGet(t, []int{0, 1, 2, 3}, majoritySoon(bounded(t), jobs, forever))
}

func TestAPatientRankOutlastsAnImpatientLeader(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	patient := majoritySoon(bounded(t), jobs[1:2], forever)
	until(t, jobs[0], func() bool { return jobs[0].meetings[majorityMeeting] != nil })
	allFail(t, comm.ErrNoMajority, majoritySoon(bounded(t), jobs[:1], time.Millisecond))
	allGet(t, []int{0, 1, 2, 3}, append(patient, majoritySoon(bounded(t), without(jobs, 1), forever)...))
}

func TestARankThatGaveUpIsNotCounted(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	ctx, cancel := context.WithCancel(t.Context())
	quitter := majoritySoon(ctx, jobs[2:], forever)
	until(t, jobs[0], func() bool { m := jobs[0].meetings[majorityMeeting]; return m != nil && m.came().has(2) })
	cancel()
	allFail(t, context.Canceled, quitter)
	allFail(t, comm.ErrNoMajority, majoritySoon(bounded(t), jobs[:1], time.Millisecond))
}

func TestRanksThatEndedDoNotCount(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 2, 0)
	require.NoError(t, processes[0].Process.Kill())
	allGet(t, []int{1}, majoritySoon(bounded(t), jobs, forever))

	jobs = start(t, 20)
	waits := majoritySoon(bounded(t), jobs[18:], forever)
	require.NoError(t, jobs[0].Close())
	for _, j := range jobs[1:18] {
		j.cancelAlive()
	}
	allGet(t, []int{18, 19}, waits)
}

func TestAStoppedRankCounts(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 2, 0)
	processes[0].stop(t)
	allFail(t, comm.ErrNoMajority, majoritySoon(bounded(t), jobs, time.Millisecond))
}

// It wakes to find every other rank dead, which must not look like being the last survivor.
func TestARankThatSleptThroughTheMeetingIsLate(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 3, 0)
	sleeper := processes[0]
	sleeper.stop(t)
	allGet(t, []int{1, 2}, majorityOf(bounded(t), jobs))
	jobs[0].halt()
	jobs[1].halt()
	require.NoError(t, sleeper.Process.Signal(syscall.SIGCONT))
	sleeper.say(t, "majority")
	assert.Contains(t, sleeper.line(t), ErrLate.Error())
}

func TestUnreachableRanksCountAndAreNotAwaited(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	waits := majoritySoon(bounded(t), jobs[:2], forever)
	// Ranks 2 and 3 still run, and report a rank that shuns them as lost. So neither of the others can rely on being told.
	for _, j := range jobs[:2] {
		j.locked(func() {
			j.record(2, unreachable)
			j.record(3, unreachable)
		})
	}
	allFail(t, comm.ErrNoMajority, waits)
}

// Only rank 2 has the proposal, so the next leader must learn it from a receipt.
func TestANewLeaderTakesOverAnAcceptedProposal(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	a := jobs[0].newCall("key", jobs[0].everyone(), "majority")
	_, answered := a.sendUntilAnswered(bounded(t), 2, a.about(msgPropose, message{Ballot: 3, Ranks: setOf([]int{0, 2})}), nil)
	require.True(t, answered)
	jobs[0].halt()
	allFail(t, ErrLate, majoritySoon(bounded(t), jobs[1:2], forever))
	allGet(t, []int{0, 2}, majoritySoon(bounded(t), jobs[2:], forever))
}

func TestThereIsOneResultWhateverThePatiencesAndCuts(t *testing.T) {
	t.Parallel()
	for range 6 {
		jobs, network := startWithCuts(t, 5)
		var waits []func() ([]int, error)
		for _, r := range rand.Perm(len(jobs)) {
			network.isolate(rand.Perm(len(jobs))[:rand.N(3)]...)
			waits = append(waits, majoritySoon(bounded(t), jobs[r:r+1], 1+rand.N(30*time.Millisecond))...)
			time.Sleep(rand.N(20 * time.Millisecond))
		}
		network.isolate()
		for _, wait := range waits {
			_, _ = wait()
		}
		var want []int
		for _, wait := range append(waits, majoritySoon(bounded(t), jobs, forever)...) {
			ranks, err := wait()
			if errors.Is(err, ErrLate) || errors.Is(err, comm.ErrNoMajority) {
				continue
			}
			require.NoError(t, err)
			if want == nil {
				want = ranks
			}
			assert.Equal(t, want, ranks)
		}
		assert.GreaterOrEqual(t, len(want), 3)
	}
}

package job

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestMeetingsPairUpInOrder(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup
	for _, j := range start(t, 4) {
		r := j.Rank()
		for key, members := range map[string][]int{"all": {3, 1, 0, 2}, "pair": {r, r ^ 2}, "alone": {r}} {
			wg.Go(func() {
				for n := range 10 {
					want := map[int][]byte{}
					for _, m := range members {
						want[m] = bytes.Repeat([]byte{byte(m), byte(n)}, n%3*MaxData/4)
					}
					got, err := j.Meet(bounded(t), key, members, time.Duration(n%2)*forever, want[r])
					assert.NoError(t, err)
					assert.Equal(t, want, got)
				}
				j.locked(func() {
					for id := range j.meetings {
						assert.NotEqual(t, digestOf(key), id.Key, "a finished meeting is kept")
					}
				})
			})
		}
	}
	wg.Wait()
}

func TestLeavingAfterAMeetingDoesNotBreakIt(t *testing.T) {
	t.Parallel()
	for round := range 8 {
		var waits []func() ([]int, error)
		for _, j := range start(t, 5) {
			waits = append(waits, soon(func() ([]int, error) {
				defer j.Close() //nolint:errcheck // it cannot fail
				return meet(bounded(t), j, "key", j.everyone(), time.Duration(round%2)*forever)
			}))
		}
		allGet(t, []int{0, 1, 2, 3, 4}, waits)
	}
}

func TestMeetNamesTheGone(t *testing.T) {
	t.Parallel()
	for victim := range 3 {
		for _, dies := range []bool{true, false} {
			jobs := start(t, 4)
			others := slices.Delete(slices.Clone(jobs), victim, victim+1)
			waits := meetSoon(bounded(t), others[:2], 0)
			want := MissingError{Died: []int{victim}}
			if dies {
				jobs[victim].halt()
			} else {
				want = MissingError{Left: []int{victim}}
				require.NoError(t, jobs[victim].Close())
			}
			for _, wait := range waits {
				_, err := wait()
				assert.Equal(t, want, missing(t, err))
			}
			_, err := meetSoon(bounded(t), others[2:], 0)[0]()
			assert.Equal(t, want, missing(t, err), "one that comes later")
		}
	}
}

func TestMeetNamesTheMissingWhoeverGivesUp(t *testing.T) {
	t.Parallel()
	for quitter := range 3 {
		jobs := start(t, 5)
		ctx, cancel := context.WithCancel(t.Context())
		waits := meetSoon(ctx, jobs[quitter:quitter+1], 0)
		waits = append(waits, meetSoon(bounded(t), slices.Delete(slices.Clone(jobs[:3]), quitter, quitter+1), 0)...)
		untilCame(t, jobs[0], 3)
		cancel()
		for _, wait := range waits {
			_, err := wait()
			assert.Equal(t, MissingError{Missing: []int{3, 4}}, missing(t, err))
			assert.ErrorIs(t, err, context.Canceled)
			assert.EqualError(t, err, `job: meeting "key": ranks 3, 4 did not come: context canceled`)
		}
	}
}

func TestMeetNamesAMissingLeader(t *testing.T) {
	t.Parallel()
	jobs := start(t, 4)
	ctx, cancel := context.WithCancel(t.Context())
	waits := meetSoon(ctx, jobs[1:3], 0)
	untilCame(t, jobs[0], 2)
	cancel()
	for _, wait := range waits {
		_, err := wait()
		assert.Equal(t, MissingError{Missing: []int{0, 3}}, missing(t, err))
	}
	_, err := meetSoon(bounded(t), jobs[:1], 0)[0]()
	assert.Equal(t, MissingError{Missing: []int{0, 3}}, missing(t, err), "the leader learns that it was late")
}

func TestPatienceDoesNotWaitForTheGone(t *testing.T) {
	t.Parallel()
	jobs := start(t, 6)
	jobs[0].halt()
	allGet(t, []int{1, 2, 3, 4, 5}, meetSoon(bounded(t), jobs[1:], forever))
	waits := meetSoon(bounded(t), jobs[3:], forever)
	jobs[1].halt()
	require.NoError(t, jobs[2].Close())
	allGet(t, []int{3, 4, 5}, waits)
	jobs[3].halt()
	jobs[5].halt()
	allGet(t, []int{4}, meetSoon(bounded(t), jobs[4:5], forever))
}

func TestTheLateAreRefusedEvenAfterAllHaveLeft(t *testing.T) {
	t.Parallel()
	for late := range 2 {
		jobs := start(t, 2)
		allGet(t, []int{1 - late}, meetSoon(bounded(t), jobs[1-late:2-late], time.Millisecond))
		require.NoError(t, jobs[1-late].Close())
		_, err := meet(bounded(t), jobs[late], "key", []int{0, 1}, forever)
		assert.ErrorIs(t, err, ErrLate)
	}
}

// A leader that dies may have told some of its decision. Its successor must not make another.
func TestASuccessorRepeatsTheProposal(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	ctx, all := bounded(t), []int{0, 1, 2}
	waits := meetSoon(ctx, jobs[1:], forever)
	untilCame(t, jobs[0], 2)
	a := jobs[0].enter("key", all, true, dataOf(0))
	data, err := a.load(ctx, all)
	require.NoError(t, err)
	a.tell(ctx, all, a.about(msgPropose, message{Ballot: 3, Ranks: setOf(all)}), payloadsOf(all, data))
	a.tell(ctx, []int{2}, a.about(msgDecide, message{Ranks: setOf(all)}), nil)
	jobs[0].halt()
	allGet(t, all, waits)
}

// Rank 2 has heard of the leader's death and follows rank 1, which then gets the leader's last message.
func TestARankThatIsFollowedForwardsADeadLeadersDecision(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	ctx, all := bounded(t), []int{0, 1, 2}
	waits := meetSoon(ctx, jobs[1:], forever)
	untilCame(t, jobs[0], 2)
	a := jobs[0].enter("key", all, true, dataOf(0))
	data, err := a.load(ctx, all)
	require.NoError(t, err)
	a.tell(ctx, all, a.about(msgPropose, message{Ballot: 3, Ranks: setOf(all)}), payloadsOf(all, data))
	jobs[2].locked(func() { jobs[2].record(0, died) })
	until(t, jobs[1], func() bool { return jobs[1].meetings[first].followed })
	a.tell(ctx, []int{1}, a.about(msgDecide, message{Ranks: setOf(all)}), nil)
	allGet(t, all, waits)
}

// dying is a connection whose process is killed after its first write.
type dying struct{ net.Conn }

func (c dying) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	return n, errors.Join(err, c.Close())
}

func TestALeadersDeathDoesNotPartAProposalFromItsData(t *testing.T) {
	t.Parallel()
	jobs := start(t, 3)
	ctx, all := bounded(t), []int{0, 1, 2}
	waits := meetSoon(ctx, jobs[1:], forever)
	untilCame(t, jobs[0], 2)
	a := jobs[0].enter("key", all, true, dataOf(0))
	data, err := a.load(ctx, all)
	require.NoError(t, err)
	proposal := a.about(msgPropose, message{Ballot: 3, Ranks: setOf(all)})
	_ = a.post(dying{connect(t, a.peers[1])}, 1, proposal, payloadsOf(all, data)) // The waits show what has arrived.
	jobs[0].halt()
	allGet(t, all, waits)
}

func TestSurvivorsAgreeWheneverOthersDie(t *testing.T) {
	t.Parallel()
	for range 15 {
		jobs := start(t, 6)
		waits := meetSoon(bounded(t), jobs, forever)
		for _, victim := range jobs[:3] {
			time.Sleep(rand.N(4 * time.Millisecond))
			victim.halt()
		}
		want, err := waits[5]()
		require.NoError(t, err)
		assert.Subset(t, want, []int{3, 4, 5})
		allGet(t, want, waits[3:])
		for _, wait := range waits[:3] {
			if got, err := wait(); err == nil {
				assert.Equal(t, want, got, "one that died afterwards")
			}
		}
	}
}

func TestMeetRefusesDifferentTerms(t *testing.T) {
	t.Parallel()
	for _, patience := range []time.Duration{0, forever} {
		jobs := start(t, 3)
		whole := meetSoon(bounded(t), jobs[:1], patience)[0]
		_, err := meet(bounded(t), jobs[1], "key", []int{0, 1}, patience)
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		_, err = whole()
		assert.ErrorContains(t, err, "disagree on its members")
	}
}

// A receipt may be written after Meet has returned.
func TestTheResultIsTheCallersToChange(t *testing.T) {
	t.Parallel()
	j := newJob(Env{Size: 2})
	a := j.enter("key", j.everyone(), true, dataOf(0))
	_, r := j.hearMeeting(a.about(msgCall, message{Ballot: 3}))
	all, err := a.load(t.Context(), []int{0})
	require.NoError(t, err)
	clear(all[0])
	assert.Equal(t, dataOf(0), r.Data)
}

func TestCloseEndsAMeeting(t *testing.T) {
	t.Parallel()
	for _, patience := range []time.Duration{0, forever} {
		jobs := start(t, 3)
		waits := meetSoon(bounded(t), jobs[:2], patience)
		untilCame(t, jobs[0], 2)
		require.NoError(t, jobs[1].Close())
		_, err := waits[1]()
		assert.ErrorIs(t, err, ErrClosed)
		_, err = meet(bounded(t), jobs[1], "key", []int{1}, patience)
		assert.ErrorIs(t, err, ErrClosed)
	}
}

package inprocess

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
)

var everyone = []int{0, 1, 2}

type outcome struct {
	came map[int][]byte
	err  error
}

// meet returns once the rank is waiting, or is done.
func meet(ctx context.Context, l comm.Link, patience time.Duration, data byte) <-chan outcome {
	result := make(chan outcome, 1)
	go func() {
		came, err := l.Meet(ctx, "key", everyone, patience, []byte{data})
		result <- outcome{came, err}
	}()
	synctest.Wait()
	return result
}

func TestTheNthCallsMeet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		links, ctx := Links(3), t.Context()
		first, second := meet(ctx, links[0], 0, 1), meet(ctx, links[0], 0, 2)
		meet(ctx, links[1], 0, 3)
		meet(ctx, links[1], 0, 4)
		assert.Empty(t, first)
		last := meet(ctx, links[2], 0, 5)
		want := outcome{came: map[int][]byte{0: {1}, 1: {3}, 2: {5}}}
		assert.Equal(t, want, <-first)
		assert.Equal(t, want, <-last)
		assert.Empty(t, second)
		meet(ctx, links[2], 0, 6)
		assert.Equal(t, outcome{came: map[int][]byte{0: {2}, 1: {4}, 2: {6}}}, <-second)
		assert.Empty(t, links[0].(link).meetings)
	})
}

func TestWithoutPatienceOneWhoGivesUpFailsAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		links := Links(3)
		ctx, cancel := context.WithCancel(t.Context())
		waiter, quitter := meet(t.Context(), links[0], 0, 0), meet(ctx, links[1], 0, 1)
		cancel()
		synctest.Wait()
		for _, result := range []<-chan outcome{quitter, waiter, meet(t.Context(), links[2], 0, 2)} {
			require.Len(t, result, 1)
			err := (<-result).err
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorContains(t, err, "waiting for ranks [2]")
		}
	})
}

func TestPatienceLeavesOutTheLateAndThoseWhoGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		links, start := Links(3), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		waiter, quitter := meet(t.Context(), links[0], time.Minute, 0), meet(ctx, links[1], time.Minute, 1)
		assert.ErrorIs(t, (<-quitter).err, context.DeadlineExceeded)
		assert.Equal(t, outcome{came: map[int][]byte{0: {0}}}, <-waiter)
		assert.Equal(t, time.Minute, time.Since(start))
		assert.ErrorContains(t, (<-meet(t.Context(), links[2], time.Minute, 2)).err, "rank 2 came too late")
	})
}

func TestFollowersHearTheFirstNoticeOnce(t *testing.T) {
	links, heard := Links(4), map[int][]comm.PeerError{}
	follow := func(rank int, group string) func() {
		return links[rank].Follow(group, nil, func(notice comm.PeerError) { heard[rank] = append(heard[rank], notice) })
	}
	follow(0, "group")
	follow(1, "group")
	follow(2, "group")()
	stop := follow(2, "another")
	notice := comm.PeerError{Fault: true, Reason: "first"}
	links[0].Announce(t.Context(), "group", nil, notice)
	links[1].Announce(t.Context(), "group", nil, comm.PeerError{Member: 1})
	follow(3, "group")
	assert.Equal(t, map[int][]comm.PeerError{1: {notice}, 3: {notice}}, heard)
	stop()
	assert.NotContains(t, links[0].(link).groups, "another")
}

func TestOnlyAMajorityGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		links := Links(3)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := links[0].MeetMajority(ctx, "key", everyone, time.Minute)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = links[1].MeetMajority(t.Context(), "key", everyone, time.Minute)
		assert.ErrorIs(t, err, comm.ErrNoMajority, "a rank that gave up was counted")

		results := make(chan []int)
		for _, l := range links[1:] {
			go func() {
				ranks, err := l.MeetMajority(t.Context(), "key", everyone, time.Minute)
				assert.NoError(t, err)
				results <- ranks
			}()
		}
		assert.Equal(t, [][]int{{1, 2}, {1, 2}}, [][]int{<-results, <-results})
		_, err = links[0].MeetMajority(t.Context(), "key", everyone, time.Minute)
		assert.ErrorContains(t, err, "rank 0 came too late")
	})
}

package job

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/launch"
)

// forever is a patience that no test outlasts.
const forever = time.Hour

// bounded returns a context that ends only if the test hangs.
func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// places returns the Env of each rank of a new job.
func places(t *testing.T, size int) []Env {
	port, release, err := launch.ReservePort()
	require.NoError(t, err)
	t.Cleanup(release)
	envs := make([]Env, size)
	for r := range envs {
		envs[r] = Env{Rank: r, Size: size, Master: fmt.Sprint("127.0.0.1:", port), ID: "test", Secret: "open sesame"}
	}
	return envs
}

// soon runs f in the background. What it returns waits for the result.
func soon[T any](f func() (T, error)) func() (T, error) {
	once := sync.OnceValues(f)
	go once() //nolint:errcheck // the caller gets it
	return once
}

func joinSoon(ctx context.Context, t *testing.T, env Env) func() (*Job, error) {
	joined := soon(func() (*Job, error) { return Join(ctx, env) })
	t.Cleanup(func() {
		if j, err := joined(); err == nil {
			assert.NoError(t, j.Close())
		}
	})
	return joined
}

func joinAll(t *testing.T, envs []Env) []*Job {
	var joins []func() (*Job, error)
	for _, env := range envs {
		joins = append(joins, joinSoon(bounded(t), t, env))
	}
	return results(t, joins)
}

func results[T any](t *testing.T, waits []func() (T, error)) (all []T) {
	t.Helper()
	for _, wait := range waits {
		result, err := wait()
		require.NoError(t, err)
		all = append(all, result)
	}
	return all
}

func start(t *testing.T, size int) []*Job { return joinAll(t, places(t, size)) }

func dataOf(rank int) []byte { return fmt.Append(nil, "from ", rank) }

// meet returns who came, having checked their data.
func meet(ctx context.Context, j *Job, key string, members []int, patience time.Duration) ([]int, error) {
	all, err := j.Meet(ctx, key, members, patience, dataOf(j.Rank()))
	for r, data := range all {
		if !slices.Equal(data, dataOf(r)) {
			return nil, fmt.Errorf("rank %d's data is %q", r, data)
		}
	}
	return slices.Sorted(maps.Keys(all)), err
}

// meetSoon has these ranks come to a meeting of the whole job.
func meetSoon(ctx context.Context, jobs []*Job, patience time.Duration) (waits []func() ([]int, error)) {
	for _, j := range jobs {
		waits = append(waits, soon(func() ([]int, error) { return meet(ctx, j, "key", j.everyone(), patience) }))
	}
	return waits
}

func allGet(t *testing.T, want []int, waits []func() ([]int, error)) {
	t.Helper()
	for _, got := range results(t, waits) {
		assert.Equal(t, want, got)
	}
}

func missing(t *testing.T, err error) MissingError {
	t.Helper()
	var e *MissingError
	require.ErrorAs(t, err, &e)
	return MissingError{Missing: e.Missing, Died: e.Died, Left: e.Left}
}

// until waits for a state of j, which it reads under j.mu.
func until(t *testing.T, j *Job, ready func() bool) {
	t.Helper()
	require.True(t, j.await(bounded(t), ready))
}

var first = meetingID{Key: digestOf("key"), N: 1}

// untilCame waits until j has the data of so many ranks for the first meeting.
func untilCame(t *testing.T, j *Job, count int) {
	t.Helper()
	require.Eventually(t, func() (ok bool) {
		j.locked(func() { ok = j.meetings[first] != nil && len(j.meetings[first].data) == count })
		return ok
	}, time.Minute, time.Millisecond)
}

func follow(j *Job, members ...int) <-chan comm.PeerError {
	ended := make(chan comm.PeerError, 8)
	j.Follow("group", members, func(e comm.PeerError) { ended <- e })
	return ended
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-bounded(t).Done():
		require.FailNow(t, "nothing came")
	}
	return v
}

func deathOf(rank int) comm.PeerError { return died.notice(rank) }

// cuts makes dials between chosen ranks time out. Connections that are open stay so.
type cuts struct {
	isolated atomic.Pointer[[]int]
	dials    atomic.Int32
}

// isolate cuts these ranks off from the others. With none, it heals the network.
func (c *cuts) isolate(ranks ...int) { c.isolated.Store(&ranks) }

// startWithCuts returns once every rank is watched, so that a cut does not look like a lost machine.
func startWithCuts(t *testing.T, size int) ([]*Job, *cuts) {
	c := new(cuts)
	c.isolate()
	var joins []func() (*Job, error)
	for _, env := range places(t, size) {
		j := newJob(env)
		t.Cleanup(j.halt)
		j.dial = func(ctx context.Context, address string) (net.Conn, error) {
			defer c.dials.Add(1)
			side := *c.isolated.Load()
			if slices.Contains(side, env.Rank) != slices.Contains(side, slices.Index(j.peers, address)) {
				return nil, os.ErrDeadlineExceeded
			}
			return dial(ctx, address)
		}
		joins = append(joins, soon(func() (*Job, error) { return j, j.join(bounded(t)) }))
	}
	jobs := results(t, joins)
	require.Eventually(t, func() bool { return int(c.dials.Load()) >= size*min(size-1, 8) }, time.Minute, time.Millisecond)
	return jobs, c
}

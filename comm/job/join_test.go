package job

import (
	"context"
	"io"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/poll"
)

func connect(t *testing.T, address string) (c net.Conn) {
	t.Helper()
	require.Eventually(t, func() bool {
		var err error
		c, err = dial(t.Context(), address)
		return err == nil
	}, time.Minute, time.Millisecond)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// joinTwice starts a rank twice. It returns, once one is refused and so the other is in, that other.
func joinTwice(ctx context.Context, t *testing.T, env Env) func() (*Job, error) {
	t.Helper()
	twins := []func() (*Job, error){joinSoon(ctx, t, env), joinSoon(ctx, t, env)}
	ended := make(chan int, 2)
	for i, twin := range twins {
		go func() {
			_, _ = twin()
			ended <- i
		}()
	}
	loser := receive(t, ended)
	_, err := twins[loser]()
	require.ErrorIs(t, err, ErrRefused)
	require.ErrorContains(t, err, "already has a rank")
	return twins[1-loser]
}

func TestJoinNamesTheMissingWhoeverGivesUp(t *testing.T) {
	t.Parallel()
	for quitter := range 3 {
		envs := places(t, 6)
		short, cancel := context.WithCancel(t.Context())
		contexts := []context.Context{bounded(t), bounded(t), bounded(t)}
		contexts[quitter] = short
		joins := []func() (*Job, error){
			joinSoon(contexts[0], t, envs[0]), joinTwice(contexts[1], t, envs[1]), joinTwice(contexts[2], t, envs[4]),
		}
		cancel()
		for _, join := range joins {
			_, err := join()
			assert.Equal(t, MissingError{Missing: []int{2, 3, 5}}, missing(t, err))
			assert.ErrorIs(t, err, context.Canceled)
			assert.ErrorContains(t, err, "ranks 2, 3, 5 did not come")
		}
	}
}

func TestJoinNamesAMissingMaster(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := Join(ctx, places(t, 2)[1])
	assert.Equal(t, MissingError{Missing: []int{0}}, missing(t, err))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestOutsidersDoNotDisturbAJob(t *testing.T) {
	t.Parallel()
	envs := places(t, 3)
	early := joinSoon(bounded(t), t, envs[1]) // before the master
	master := joinSoon(bounded(t), t, envs[0])
	strangers := func(address string) {
		for _, words := range []string{"", "x", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "\xff\xff\xff\xff", "\x00\x00\x00\x02{}", strings.Repeat("\x00", 99)} {
			_, err := io.WriteString(connect(t, address), words)
			require.NoError(t, err)
		}
	}
	outsiders := func() {
		for want, change := range map[string]func(*Env){
			"another job":          func(e *Env) { e.ID = "other" },
			"another job than":     func(e *Env) { e.ID, e.Rank = "other", 0 },
			"SEGALLOC_SECRET":      func(e *Env) { e.Secret = "guess" },
			"has 3 ranks, not 4":   func(e *Env) { e.Size = 4 },
			"already has a rank 0": func(e *Env) { e.Rank = 0 },
		} {
			env := envs[2]
			change(&env)
			_, err := Join(bounded(t), env)
			assert.ErrorIs(t, err, ErrRefused, want)
			assert.ErrorContains(t, err, want)
		}
	}
	strangers(envs[0].Master)
	outsiders()
	jobs := results(t, []func() (*Job, error){master, early, joinSoon(bounded(t), t, envs[2])})
	outsiders()
	_, err := Join(bounded(t), envs[2])
	assert.ErrorContains(t, err, "already has a rank 2")

	strangers(jobs[0].peers[0])
	other := newJob(envs[1])
	other.peers = jobs[0].peers
	_, answered := other.send(bounded(t), 0, message{Kind: msgDied, Ranks: setOf([]int{2})}, nil)
	assert.False(t, answered, "a message without the job's key")
	allGet(t, []int{0, 1, 2}, meetSoon(bounded(t), jobs, forever))
}

func TestARankThatDiesWhileWaitingCanStartAgain(t *testing.T) {
	t.Parallel()
	envs := places(t, 3)
	master := joinSoon(bounded(t), t, envs[0])
	c := connect(t, envs[0].Master)
	require.NoError(t, newJob(envs[1]).greet(c, 1))
	require.NoError(t, c.(*net.TCPConn).CloseWrite())
	_, err := io.ReadAll(c) // until the master has noticed
	require.NoError(t, err)
	jobs := append(joinAll(t, envs[1:]), results(t, []func() (*Job, error){master})...)
	allGet(t, []int{0, 1, 2}, meetSoon(bounded(t), jobs, 0))
}

// One launch may run several programs in turn, and rank 0 may be the last to finish each.
func TestTheNextJobWaitsForTheLastToEnd(t *testing.T) {
	t.Parallel()
	envs := places(t, 2)
	jobs := joinAll(t, envs)
	require.NoError(t, jobs[1].Close())
	until(t, jobs[0], func() bool { return jobs[0].fates[1] == left })
	next := joinSoon(bounded(t), t, envs[1])

	_, _, err := newJob(envs[1]).callMasterOnce(bounded(t), 1)
	require.NotErrorIs(t, err, ErrRefused)
	assert.ErrorContains(t, err, "still in an earlier job")

	require.NoError(t, jobs[0].Close())
	jobs = results(t, []func() (*Job, error){joinSoon(bounded(t), t, envs[0]), next})
	allGet(t, []int{0, 1}, meetSoon(bounded(t), jobs, 0))
}

func TestAFailedJoinDoesNotRefuseTheNextAttempt(t *testing.T) {
	t.Parallel()
	envs := places(t, 2)
	master := newJob(envs[0])
	defer master.halt()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, master.join(ctx), context.Canceled)
	_, _, err := newJob(envs[1]).callMasterOnce(bounded(t), 1)
	assert.NotErrorIs(t, err, ErrRefused)
	assert.ErrorContains(t, err, "still in an earlier job")
}

func TestRank0TakesAPortThatIsBeingGivenUp(t *testing.T) {
	t.Parallel()
	envs := places(t, 2)
	l, err := net.Listen("tcp", envs[0].Master)
	require.NoError(t, err)
	master := joinSoon(bounded(t), t, envs[0])
	c, err := l.Accept()
	require.NoError(t, err)
	require.NoError(t, l.Close())
	require.NoError(t, c.Close())
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	joinSoon(ctx, t, envs[1])
	_, err = master()
	assert.NoError(t, err)
}

func TestRank0SaysThatItsPortIsTaken(t *testing.T) {
	t.Parallel()
	env := places(t, 2)[0]
	l, err := net.Listen("tcp", env.Master)
	require.NoError(t, err)
	_, err = Join(bounded(t), env)
	assert.ErrorIs(t, err, syscall.EADDRINUSE)
	assert.ErrorContains(t, err, "SEGALLOC_MASTER")
	assert.NoError(t, l.Close())
}

func TestJoinNamesAMasterThatDies(t *testing.T) {
	t.Parallel()
	env := places(t, 3)[1]
	l, err := net.Listen("tcp", env.Master)
	require.NoError(t, err)
	join := joinSoon(bounded(t), t, env)
	c, err := l.Accept()
	require.NoError(t, err)
	ch := challenge{Protocol: protocol}
	require.NoError(t, writeFrame(c, ch))
	h, err := readFrame[hello](c, maxHello)
	require.NoError(t, err)
	require.NoError(t, writeFrame(c, answer{Proof: h.proof(env.Secret, "master", ch)}))
	require.NoError(t, c.Close())
	require.NoError(t, l.Close())
	_, err = join()
	assert.Equal(t, MissingError{Died: []int{0}}, missing(t, err))
}

func TestAFalseMasterIsRefused(t *testing.T) {
	t.Parallel()
	for want, words := range map[string][]byte{
		"another program":               []byte("SSH-2.0-x\r\n"),
		"another version":               frame(challenge{Protocol: "segalloc job 0"}),
		"does not know SEGALLOC_SECRET": append(frame(challenge{Protocol: protocol}), frame(answer{})...),
	} {
		env := places(t, 2)[1]
		l, err := net.Listen("tcp", env.Master)
		require.NoError(t, err)
		join := joinSoon(bounded(t), t, env)
		c, err := l.Accept()
		require.NoError(t, err)
		_, err = c.Write(words)
		require.NoError(t, err)
		heard, _ := io.ReadAll(c)
		assert.NotContains(t, string(heard), string(env.Secret))
		_, err = join()
		assert.ErrorIs(t, err, ErrRefused)
		assert.ErrorContains(t, err, want)
		require.NoError(t, c.Close())
		require.NoError(t, l.Close())
	}
}

func TestCloseLeavesNoGoroutines(t *testing.T) {
	before := runtime.NumGoroutine()
	jobs := start(t, 12)
	connect(t, jobs[0].Env().Master)
	connect(t, jobs[1].peers[1])
	follow(jobs[0], 0, 1)
	allGet(t, jobs[0].everyone(), meetSoon(bounded(t), jobs, forever))
	for _, j := range jobs {
		require.NoError(t, j.Close())
	}
	assert.NoError(t, poll.For(time.Minute, func() (bool, error) { return runtime.NumGoroutine() <= before, nil }))
}

func TestAloneAndMisuse(t *testing.T) {
	alone, err := Join(t.Context(), Env{Size: 1})
	require.NoError(t, err)
	allGet(t, []int{0}, meetSoon(t.Context(), []*Job{alone}, 0))

	ctx, me := t.Context(), []int{0}
	refuses := func(members []int, patience time.Duration, size int) {
		t.Helper()
		_, err := alone.Meet(ctx, "key", members, patience, make([]byte, size))
		assert.ErrorIs(t, err, alloc.ErrInvalid)
		alone.Announce(ctx, "group", members, comm.PeerError{})
		alone.Follow("group", members, nil)()
	}
	refuses(me, -1, 0)
	refuses(me, 0, MaxData+1)
	for _, members := range [][]int{nil, {0, 0}, {0, 1}, {-1, 0}} {
		refuses(members, 0, 0)
	}
	_, err = Join(ctx, Env{})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	assert.NoError(t, alone.Close())
}

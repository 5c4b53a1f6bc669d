package job

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fading is a connection to a rank that answers, and whose machine is then lost.
type fading struct{ net.Conn }

func (c fading) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if errors.Is(err, io.EOF) {
		err = syscall.ETIMEDOUT
	}
	return n, err
}

// answerOnce returns a connection to a rank that answers a message and hangs up.
func answerOnce(r receipt) net.Conn {
	near, far := net.Pipe()
	go func() {
		_, _ = io.ReadFull(far, make([]byte, tokenSize))
		_, _ = readFrame[message](far, maxFrame)
		_ = writeFrame(far, r)
		_ = far.Close()
	}()
	return near
}

// watcher is rank 0, alone on its machine. The others, 12 to a machine, exist only in reach.
func watcher(t *testing.T, size int, reach func(rank int) (net.Conn, error)) *Job {
	l, err := listen(loopback, "0")
	require.NoError(t, err)
	j := newJob(Env{Size: size})
	j.peers = []string{l.Addr().String()}
	for r := 1; r < size; r++ {
		j.peers = append(j.peers, fmt.Sprintf("127.0.0.%d:%d", 2+(r-1)/12, r))
	}
	j.dial = func(ctx context.Context, address string) (net.Conn, error) {
		if strings.HasPrefix(address, loopback+":") {
			return dial(ctx, address)
		}
		return reach(slices.Index(j.peers, address))
	}
	j.wg.Go(func() { accept(j.alive, l, &j.wg, j.admit) })
	t.Cleanup(j.halt)
	j.startWatching()
	return j
}

func TestEveryRankOfALostMachineDies(t *testing.T) {
	t.Parallel()
	var dials [25]atomic.Int32
	j := watcher(t, len(dials), func(rank int) (net.Conn, error) {
		if dials[rank].Add(1) > 1 || rank > 8 {
			return nil, os.ErrDeadlineExceeded
		}
		return fading{answerOnce(receipt{})}, nil
	})
	assert.Equal(t, unreachable.notice(12), receive(t, follow(j, 0, 12)), "on a machine that was watched")
	assert.Equal(t, unreachable.notice(24), receive(t, follow(j, 0, 24)), "on the next, lost with it")
	assert.Zero(t, dials[12].Load(), "its machine was known to be lost")
}

func TestWhatIsProofOfAnEnd(t *testing.T) {
	t.Parallel()
	type dialed func() (net.Conn, error)
	fails := func(err error) dialed { return func() (net.Conn, error) { return nil, err } }
	answers := func(r receipt) dialed { return func() (net.Conn, error) { return answerOnce(r), nil } }
	for name, c := range map[string]struct {
		first, later dialed
		want         fate
	}{
		"a closed port":                 {fails(syscall.ECONNREFUSED), fails(syscall.ECONNREFUSED), died},
		"a hang-up, and then no route":  {answers(receipt{}), fails(syscall.EHOSTUNREACH), died},
		"no route":                      {fails(syscall.EHOSTUNREACH), fails(syscall.ECONNREFUSED), unreachable},
		"a closed port after a silence": {fails(os.ErrDeadlineExceeded), fails(syscall.ECONNREFUSED), unreachable},
		"a rank that has given this up": {answers(receipt{FoundUnreachable: true}), fails(syscall.ECONNREFUSED), unreachable},
	} {
		var dials atomic.Int32
		j := watcher(t, 2, func(int) (net.Conn, error) {
			if dials.Add(1) == 1 {
				return c.first()
			}
			return c.later()
		})
		assert.Equal(t, c.want.notice(1), receive(t, follow(j, 0, 1)), name)
	}
}

// A stopped process whose backlog is full does not answer a dial.
func TestUnansweredDialsAloneAreNoDeath(t *testing.T) {
	t.Parallel()
	var dials atomic.Int32
	j := watcher(t, 2, func(int) (net.Conn, error) {
		dials.Add(1)
		return nil, os.ErrDeadlineExceeded
	})
	require.Eventually(t, func() bool { return dials.Load() > 10 || j.gone(1) }, time.Minute, time.Millisecond)
	assert.False(t, j.gone(1))
}

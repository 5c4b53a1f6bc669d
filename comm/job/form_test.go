package job

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

// formSoon has every rank of a new job call Form. Only rank 0 is given an address.
func formSoon(t *testing.T, size int, at netip.Addr) (waits []func() (*Job, error)) {
	parts := make([][]byte, size)
	var gathered sync.WaitGroup
	gathered.Add(size) // a second call by one rank would panic
	for rank, at := range append([]netip.Addr{at}, make([]netip.Addr, size-1)...) {
		formed := soon(func() (*Job, error) {
			return Form(bounded(t), rank, size, at, func(_ context.Context, mine []byte) ([][]byte, error) {
				assert.Len(t, mine, invitationSize)
				parts[rank] = mine
				gathered.Done()
				gathered.Wait()
				return parts, nil
			})
		})
		t.Cleanup(func() {
			if j, err := formed(); err == nil {
				assert.NoError(t, j.Close())
			}
		})
		waits = append(waits, formed)
	}
	return waits
}

var loopbackAddr = netip.MustParseAddr(loopback)

func TestFormedJobsWorkAndDiffer(t *testing.T) {
	t.Setenv("HOME", "")
	t.Setenv("SEGALLOC_SECRET", "unread")
	jobs, alone := results(t, formSoon(t, 3, loopbackAddr)), results(t, formSoon(t, 1, loopbackAddr))
	allGet(t, []int{0, 1, 2}, meetSoon(bounded(t), jobs, 0))
	allGet(t, []int{0}, meetSoon(bounded(t), alone, 0))
	untilLeased(t, jobs[2], 0, 1, 2)
	assert.NotEqual(t, jobs[0].Env().ID, alone[0].Env().ID)
	assert.NotEqual(t, jobs[0].Env().Secret, alone[0].Env().Secret)
	assert.Equal(t, loopbackAddr, addressOf(jobs[0].masterListener.Addr()).Addr())
}

func TestFormTellsAllThatRank0CannotListen(t *testing.T) {
	t.Parallel()
	for _, at := range []netip.Addr{{}, netip.IPv4Unspecified(), netip.MustParseAddr("192.0.2.1")} {
		for _, wait := range formSoon(t, 3, at) {
			_, err := wait()
			assert.ErrorContains(t, err, "rank 0 cannot listen")
			assert.ErrorContains(t, err, at.String())
		}
	}
}

func TestFormWithABadAllGather(t *testing.T) {
	t.Parallel()
	form := func(rank int, parts [][]byte, err error) error {
		_, err = Form(bounded(t), rank, 2, loopbackAddr, func(context.Context, []byte) ([][]byte, error) { return parts, err })
		return err
	}
	broken := errors.New("broken")
	assert.ErrorIs(t, form(0, nil, broken), broken)
	assert.ErrorIs(t, form(1, nil, nil), alloc.ErrInvalid)
	assert.ErrorIs(t, form(2, nil, broken), alloc.ErrInvalid)
	assert.ErrorContains(t, form(1, [][]byte{[]byte("{}"), nil}, nil), "rank 0's part")
}

func TestClosingAFormedJobDoesNotNeedThePeers(t *testing.T) {
	t.Parallel()
	formed := results(t, formSoon(t, 2, loopbackAddr))[0]
	j := newJob(formed.env)
	j.peers, j.leaveLimit = formed.peers, formed.leaveLimit
	j.dial = func(ctx context.Context, _ string) (net.Conn, error) {
		<-ctx.Done() // which only the limit brings about
		return nil, ctx.Err()
	}
	closed := make(chan error)
	go func() { closed <- j.Close() }()
	require.NoError(t, receive(t, closed))
}

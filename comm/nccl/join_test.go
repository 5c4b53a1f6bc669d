package nccl

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/internal/inprocess"
	"github.com/segalloc/segalloc/comm/job"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/launch"
)

// process is one rank, with a library and a device to itself.
type process struct {
	*fakeNCCL
	hooks *hooks.Hooks
	comm  *comm.Comm
	job   *job.Job
}

// setUpTogether makes the first set-up of each rank wait for the others', as NCCL's does. It takes each rank's fake.
// Create needs that wait, so that all ranks have opened the abort flag before one of them unlinks it.
func setUpTogether(fakes ...*fakeNCCL) {
	var arrived sync.WaitGroup
	arrived.Add(len(fakes))
	first := make([]sync.Once, len(fakes))
	for _, f := range fakes {
		f.api.initRank = func(out *Handle, size int32, id rawID, rank int32, cfg *config) result {
			first[rank].Do(arrived.Done)
			arrived.Wait()
			return f.initRank(out, size, id, rank, cfg)
		}
	}
}

func newProcesses(t *testing.T, size int) []*process {
	all, fakes := make([]*process, size), make([]*fakeNCCL, size)
	for rank := range all {
		fakes[rank] = newFake(t, RevokeVersion)
		all[rank] = &process{fakeNCCL: fakes[rank], hooks: newHooks(t)}
	}
	setUpTogether(fakes...)
	return all
}

func each(t *testing.T, all []*process, f func(rank int, p *process) error) {
	t.Helper()
	errs := make([]error, len(all))
	var wg sync.WaitGroup
	for rank, p := range all {
		wg.Go(func() { errs[rank] = f(rank, p) })
	}
	wg.Wait()
	require.NoError(t, errors.Join(errs...))
}

func startJob(t *testing.T, size int) []*process {
	port, release, err := launch.ReservePort()
	require.NoError(t, err)
	t.Cleanup(release)
	all := newProcesses(t, size)
	each(t, all, func(rank int, p *process) (err error) {
		p.job, err = job.Join(t.Context(), job.Env{Rank: rank, Size: size, Master: fmt.Sprint("127.0.0.1:", port), ID: "test", Secret: "test"})
		if err != nil {
			return err
		}
		t.Cleanup(func() { assert.NoError(t, p.job.Close()) })
		return nil
	})
	return all
}

func TestAJobJoinsFailsAndRegroups(t *testing.T) {
	all := startJob(t, 3)
	each(t, all, func(_ int, p *process) (err error) {
		p.comm, err = p.Join(t.Context(), p.hooks, p.job)
		return err
	})
	old := all[0].comm.ID()
	for rank, p := range all {
		assert.Equal(t, fmt.Sprintf("nccl rank %d of 3", rank), p.comm.Name())
		assert.Equal(t, old, p.comm.ID())
	}

	all[0].comm.Fail(errors.New("no more disk"))
	<-all[0].comm.Done()
	require.NoError(t, all[0].job.Close())
	each(t, all[1:], func(_ int, p *process) (err error) {
		var peer *comm.PeerError
		if assert.ErrorAs(t, p.comm.Err(), &peer) {
			assert.True(t, peer.Member == 0 && peer.Fault, peer)
		}
		p.comm, err = p.comm.Regroup(t.Context())
		return err
	})
	for rank, p := range all[1:] {
		assert.Equal(t, []int{1, 2}, p.comm.Members())
		assert.Equal(t, []string{"init[1]", "revoke", "abort", "init[1]"}, p.script())
		assert.EqualValues(t, rank, p.comms[2].rank)
		assert.Equal(t, all[1].comm.ID(), p.comm.ID())
		assert.NotEqual(t, old, p.comm.ID())
	}
}

func TestJoinNamesARankThatIsMissing(t *testing.T) {
	all := startJob(t, 2)
	require.NoError(t, all[1].job.Close())
	_, err := all[0].Join(t.Context(), all[0].hooks, all[0].job)
	var missing *job.MissingError
	require.ErrorAs(t, err, &missing)
	assert.Equal(t, []int{1}, missing.Left)
	assert.Empty(t, all[0].script())
}

func TestJoinFailsOnAllRanksIfTheFirstHasNoID(t *testing.T) {
	all, links := newProcesses(t, 2), inprocess.Links(2)
	all[0].api.uniqueID = func(*rawID) result { return errSystem }
	each(t, all, func(rank int, p *process) error {
		_, err := p.Join(t.Context(), p.hooks, links[rank])
		assert.ErrorContains(t, err, []string{"ncclGetUniqueId", "could not make an id"}[rank])
		return nil
	})
}

// deathLink is a link that reports a death to all who follow once it is set.
type deathLink struct {
	comm.Link
	death *comm.PeerError
}

func (l *deathLink) Follow(_ string, _ []int, ended func(comm.PeerError)) func() {
	if l.death != nil {
		ended(*l.death)
	}
	return func() {}
}

func TestSetUpDoesNotWaitForARankThatHasDied(t *testing.T) {
	f, h, link := newFake(t, RevokeVersion), newHooks(t), &deathLink{Link: inprocess.Links(1)[0]}
	parent, err := f.Join(t.Context(), h, link)
	require.NoError(t, err)
	f.stall, link.death = make(chan struct{}), &comm.PeerError{Member: 1, Died: true}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
	defer cancel()

	_, err = parent.Shrink(ctx, nil)
	assert.ErrorContains(t, err, "rank 1 has died")
	_, err = f.Join(ctx, h, link)
	assert.ErrorContains(t, err, "rank 1 has died")
	close(f.stall)
	assert.NoError(t, parent.Abort(t.Context()))
}

package nccl

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device/sim"
)

// flagPath returns where the file for id goes.
func flagPath(t *testing.T, id UniqueID) string {
	a, err := openAbortFlag(id)
	require.NoError(t, err)
	require.FileExists(t, a.path)
	a.unlink()
	a.close()
	return a.path
}

func TestWorkThatAPeersRevokeEndsHasFailed(t *testing.T) {
	all := newProcesses(t, 2)
	id, err := all[0].NewUniqueID()
	require.NoError(t, err)
	path := flagPath(t, id)
	each(t, all, func(rank int, p *process) (err error) {
		p.comm, err = p.Create(t.Context(), p.hooks, id, rank, 2, comm.WithMembers(4, 9)) // and no link
		return err
	})
	assert.NoFileExists(t, path)

	assert.Equal(t, &comm.PeerError{Member: 9, Fault: true}, failUnderWork(t, all))
}

// failUnderWork fails rank 1, whose revoke ends a kernel of rank 0. It returns the error of that kernel's work.
func failUnderWork(t *testing.T, all []*process) *comm.PeerError {
	p, b := all[0], block(t, all[0].hooks)
	endKernel := p.hooks.Allocator().DefaultStream().Raw().(*sim.Stream).Hold()
	work, err := p.comm.AllReduce(t.Context(), b, b, comm.Int8, comm.Sum, nil)
	require.NoError(t, err)
	waited := make(chan error, 1)
	all[1].api.revoke = func(Handle, int32) result {
		endKernel()
		waited <- work.Wait(context.Background())
		return success
	}
	all[1].comm.Fail(errors.New("no more disk"))
	var peer *comm.PeerError
	require.ErrorAs(t, <-waited, &peer)
	return peer
}

func TestACreateThatFailsLeavesNoAbortFlag(t *testing.T) {
	f := newFake(t, RevokeVersion)
	f.results["init"] = errSystem
	id, err := f.NewUniqueID()
	require.NoError(t, err)
	path := flagPath(t, id)
	_, err = f.Create(t.Context(), newHooks(t), id, 0, 2)
	require.Error(t, err)
	assert.NoFileExists(t, path)
}

func TestAnAbortFlagKeepsTheFirstNoticeAndStaysOnItsHost(t *testing.T) {
	id, err := newFake(t, RevokeVersion).NewUniqueID()
	require.NoError(t, err)
	open := func(host string) *abortFlag {
		t.Setenv("NCCL_HOSTID", host)
		a, err := openAbortFlag(id)
		require.NoError(t, err)
		t.Cleanup(func() { a.unlink(); a.close() })
		return a
	}
	first, elsewhere := open("a"), open("b")
	first.raise(comm.PeerError{Died: true})
	late := open("a")
	late.raise(comm.PeerError{Member: 1, Fault: true})
	assert.Equal(t, &comm.PeerError{Died: true}, late.err())
	assert.NoError(t, elsewhere.err())
}

package nccl

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

func block(t *testing.T, h *hooks.Hooks) alloc.Block {
	b, err := h.Allocator().Alloc(16, nil)
	require.NoError(t, err)
	return b
}

func (f *fakeNCCL) create(ranks ...*hooks.Hooks) []*comm.Comm {
	comms, err := f.CreateAll(f.t.Context(), ranks)
	require.NoError(f.t, err)
	return comms
}

func (f *fakeNCCL) awaitCall(name string) {
	require.NoError(f.t, poll.For(time.Minute, func() (seen bool, _ error) {
		f.locked(func() { seen = slices.Contains(f.calls, name) })
		return seen, nil
	}))
}

func TestCalls(t *testing.T) {
	for version, want := range map[Version][]string{
		RevokeVersion: {"init[1]", "register[2 MiB]", "gather[16 1]", "reduce[4 7 2]", "revoke", "deregister", "abort"},
		MinVersion:    {"init[0]", "register[2 MiB]", "gather[16 1]", "reduce[4 7 2]", "deregister", "abort"},
	} {
		f, h := newFake(t, version), newHooks(t)
		b := block(t, h)
		c := f.create(h)[0]
		_, err := c.AllGather(t.Context(), b, b, nil)
		require.NoError(t, err)
		work, err := c.AllReduce(t.Context(), b, b, comm.Float32, comm.Max, nil)
		require.NoError(t, err)
		require.NoError(t, work.Wait(t.Context()))
		require.NoError(t, c.Abort(t.Context()))
		assert.ErrorIs(t, c.Err(), comm.ErrAborted)
		assert.Equal(t, want, f.script(), version)
	}
}

func TestWithoutRevokeAbortEndsACallInProgress(t *testing.T) {
	f, h := newFake(t, MinVersion), newHooks(t)
	b := block(t, h)
	c := f.create(h)[0]
	f.script()
	f.polls = -1
	launched := make(chan error)
	go func() { _, err := c.AllGather(context.Background(), b, b, nil); launched <- err }()
	f.awaitCall("gather[16 1]")
	require.NoError(t, c.Abort(t.Context()))
	assert.ErrorIs(t, <-launched, comm.ErrAborted)
	assert.Equal(t, []string{"gather[16 1]", "abort"}, f.script())
}

func TestAbortSpreadsToTheRanksInTheProcess(t *testing.T) {
	f := newFake(t, RevokeVersion)
	comms := f.create(newHooks(t), newHooks(t), newHooks(t))
	f.script()
	for _, c := range comms {
		require.NoError(t, c.Abort(t.Context()))
	}
	assert.Equal(t, []string{"revoke", "revoke", "revoke", "abort", "abort", "abort"}, f.script())
}

func TestTheLastRankInTheProcessEndsThoseThatClosed(t *testing.T) {
	for _, c := range []struct {
		version Version
		end     func(*comm.Comm, context.Context) error
		want    []string
	}{
		{RevokeVersion, (*comm.Comm).Close, []string{"destroy", "destroy"}},
		{RevokeVersion, (*comm.Comm).Abort, []string{"revoke", "revoke", "abort", "abort"}},
		{MinVersion, (*comm.Comm).Abort, []string{"abort", "abort"}},
	} {
		f := newFake(t, c.version)
		comms := f.create(newHooks(t), newHooks(t))
		f.script()
		require.NoError(t, comms[0].Close(t.Context()))
		assert.Empty(t, f.script())
		require.NoError(t, c.end(comms[1], t.Context()))
		assert.Equal(t, c.want, f.script())
	}
}

func TestCloseAndAbortRace(t *testing.T) {
	for range 100 {
		comms := newFake(t, RevokeVersion).create(newHooks(t), newHooks(t))
		closed := make(chan error)
		go func() { closed <- comms[0].Close(context.Background()) }()
		require.NoError(t, comms[1].Abort(t.Context()))
		require.NoError(t, <-closed)
	}
}

func TestNullRegistrationsAreNotDeregistered(t *testing.T) {
	f, h := newFake(t, RevokeVersion), newHooks(t)
	f.noCache = true
	block(t, h)
	require.NoError(t, f.create(h)[0].Close(t.Context()))
	assert.Equal(t, []string{"init[1]", "register[2 MiB]", "destroy"}, f.script())
}

func TestAFailedCreateLeavesNothing(t *testing.T) {
	for _, version := range []Version{MinVersion, RevokeVersion} {
		for _, call := range []string{"init", "register"} {
			f, h := newFake(t, version), newHooks(t)
			block(t, h)
			f.results[call] = errSystem
			_, err := f.CreateAll(t.Context(), []*hooks.Hooks{h})
			var cause *Error
			require.ErrorAs(t, err, &cause)
			assert.ErrorContains(t, cause, "unhandled system error (2); NCCL's last warning: socket closed")
			assert.True(t, f.comms[1].gone)
			assert.Empty(t, h.Snapshot().Segments[0].Registered)
		}
	}
}

func TestCreateGivesUpAndCleansUpLater(t *testing.T) {
	f := newFake(t, RevokeVersion)
	f.stall = make(chan struct{})
	id, err := f.NewUniqueID()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err = f.Create(ctx, newHooks(t), id, 0, 2)
	assert.EqualError(t, err, "creating nccl rank 0 of 2: waiting for the other ranks: context deadline exceeded")
	close(f.stall)
	f.awaitCall("abort")
}

func TestAdopt(t *testing.T) {
	f, h := newFake(t, RevokeVersion), newHooks(t)
	const handle, elsewhere = 7, 8
	f.comms[handle], f.comms[elsewhere] = &fakeComm{rank: 2, size: 4, pending: 3}, &fakeComm{device: 1}
	block(t, h)
	_, err := f.Adopt(t.Context(), h, elsewhere)
	assert.ErrorContains(t, err, "it is on GPU 1, and the allocator on sim:0")
	c, err := f.Adopt(t.Context(), h, handle)
	require.NoError(t, err)
	assert.Equal(t, "nccl rank 2 of 4", c.Name())
	_, err = f.Adopt(t.Context(), h, handle)
	assert.ErrorContains(t, err, "attached already")

	g, err := c.Lock(t.Context())
	require.NoError(t, err)
	require.Equal(t, inProgress, f.api.allGather(0, 0, 1, 0, handle, 1))
	_, err = h.Allocator().Alloc(12<<20, nil) // registered only once that call has ended
	require.NoError(t, err)
	_, err = g.Unlock()
	require.NoError(t, err)
	require.NoError(t, c.Close(t.Context()))
	assert.Equal(t, []string{"register[2 MiB]", "gather[1 0]", "register[12 MiB]", "deregister", "deregister"}, f.script())

	again, err := f.Adopt(t.Context(), h, handle)
	require.NoError(t, err)
	require.NoError(t, again.Close(t.Context()))
	f.comms[handle].gone = true
	assert.ErrorIs(t, again.Err(), alloc.ErrClosed, "and the handle is left alone")
}

func TestATeardownThatTimesOutSaysWhatAnAdoptedRankNeeds(t *testing.T) {
	f := newFake(t, RevokeVersion)
	var ranks comm.Ranks
	f.comms[1], f.comms[2] = &fakeComm{rank: 0, size: 2}, &fakeComm{rank: 1, size: 2}
	for handle := range f.comms {
		c, err := f.Adopt(t.Context(), newHooks(t), handle)
		require.NoError(t, err)
		ranks = append(ranks, c)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	g, err := ranks[0].Lock(t.Context())
	require.NoError(t, err)
	assert.ErrorContains(t, ranks[0].Close(ended), "do not destroy the communicator until Done is closed")

	require.Error(t, ranks[0].Abort(ended))
	f.awaitCall("revoke")
	assert.ErrorContains(t, ranks[0].Abort(ended), "waiting for its other ranks in this process")
	_, err = g.Unlock()
	assert.ErrorIs(t, err, comm.ErrAborted)
	assert.NoError(t, ranks.Abort(t.Context()))
}

func TestBadArguments(t *testing.T) {
	f, h, ctx := newFake(t, RevokeVersion), newHooks(t), t.Context()
	host, err := segalloc.Open(segalloc.Host, 0)
	require.NoError(t, err)
	id := UniqueID{1}
	errOf := func(_ *comm.Comm, err error) error { return err }
	for i, err := range []error{
		errOf(f.Create(ctx, h, id, 2, 2)), errOf(f.Create(ctx, h, id, -1, 2)), errOf(f.Create(ctx, h, id, 0, 0)),
		errOf(f.Create(ctx, h, UniqueID{}, 0, 1)), errOf(f.Create(ctx, nil, id, 0, 1)),
		errOf(f.Create(ctx, host.Hooks, id, 0, 1)), errOf(f.Adopt(ctx, h, 0)),
	} {
		assert.ErrorIs(t, err, alloc.ErrInvalid, "call %d", i)
	}
	assert.Empty(t, f.script())
}

func TestLoadNamesAMissingLibrary(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "libnccl.so.2")
	t.Setenv(PathVariable, missing)
	_, err := Load("")
	assert.ErrorIs(t, err, ErrNotFound)
	assert.ErrorContains(t, err, missing)
	assert.ErrorContains(t, err, "set SEGALLOC_NCCL")
}

func TestLoadRefusesTheWrongLibrary(t *testing.T) {
	cc, err := exec.LookPath("cc")
	if err != nil {
		t.Skip("needs a C compiler")
	}
	const source = "int %s(int *v) { *v = %d; return 0; }"
	for _, c := range []struct {
		function string
		version  int
		want     error
		text     string
	}{
		{"ncclGetVersion", 22702, ErrTooOld, "version 2.27.2; install NCCL 2.27.3 or later"},
		{"ncclGetVersion", 2804, ErrTooOld, "version 2.8.4"},
		{"ncclGetVersion", 22703, ErrNotFound, "ncclCommRegister"},
		{"other", 0, ErrNotFound, "some other library"},
	} {
		path := filepath.Join(t.TempDir(), "lib")
		require.NoError(t, os.WriteFile(path+".c", fmt.Appendf(nil, source, c.function, c.version), 0o600))
		require.NoError(t, exec.CommandContext(t.Context(), cc, "-shared", "-fPIC", "-o", path+".so", path+".c").Run())
		_, err := Load(path + ".so")
		assert.ErrorIs(t, err, c.want)
		assert.ErrorContains(t, err, c.text)
	}
}

// The figures are those of nccl.h.
func TestConfigLayout(t *testing.T) {
	var c config
	assert.Equal(t, []uintptr{8, 12, 16, 32, 40, 60, 72},
		[]uintptr{unsafe.Offsetof(c.magic), unsafe.Offsetof(c.version), unsafe.Offsetof(c.blocking), unsafe.Offsetof(c.netName), unsafe.Offsetof(c.splitShare), unsafe.Offsetof(c.ctaPolicy), unsafe.Sizeof(c)})
}

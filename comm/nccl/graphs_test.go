package nccl

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/poll"
)

// graphRig is a rank whose abort and destroy wait, as NCCL's do, until the device has no graph.
type graphRig struct {
	*alloc.Allocator
	t      *testing.T
	fake   *fakeNCCL
	dev    *sim.Device
	comm   *comm.Comm
	stream *alloc.Stream
}

func newGraphRig(t *testing.T) *graphRig {
	f, h := newFake(t, RevokeVersion), newHooks(t)
	r := &graphRig{Allocator: h.Allocator(), t: t, fake: f, dev: h.Allocator().Device().(simGPU).Device}
	for _, last := range []*func(Handle) result{&f.api.abort, &f.api.destroy} {
		end := *last
		*last = func(h Handle) result {
			assert.NoError(t, poll.For(time.Minute, func() (bool, error) { return r.dev.Usage().Graphs == 0, nil }))
			return end(h)
		}
	}
	var err error
	r.stream, err = r.NewStream()
	require.NoError(t, err)
	r.comm = f.create(h)[0]
	return r
}

func (r *graphRig) reduce(*alloc.Graph) error {
	b, err := r.Alloc(16, r.stream)
	if err == nil {
		_, err = r.comm.AllReduce(r.t.Context(), b, b, comm.Float32, comm.Sum, r.stream)
	}
	return err
}

func (r *graphRig) abortBriefly() error {
	ctx, cancel := context.WithTimeout(r.t.Context(), 20*time.Millisecond)
	defer cancel()
	return r.comm.Abort(ctx)
}

func TestOurGraphsAreDestroyedFirst(t *testing.T) {
	for last, end := range map[string]func(*comm.Comm, context.Context) error{"abort": (*comm.Comm).Abort, "destroy": (*comm.Comm).Close} {
		r := newGraphRig(t)
		g, err := r.Capture(r.stream, nil, r.reduce)
		require.NoError(t, err)
		require.NoError(t, g.Launch(nil))
		assert.ErrorIs(t, g.Pool().Pause(t.Context(), alloc.KeepContents), alloc.ErrBusy)
		require.NoError(t, end(r.comm, t.Context()))
		assert.Contains(t, r.fake.script(), last)
		assert.ErrorContains(t, g.Launch(nil), r.comm.Name())
		assert.NoError(t, errors.Join(g.Pool().Pause(t.Context(), alloc.KeepContents), g.Close()))
	}
}

func TestAbortNamesTheApplicationsGraphs(t *testing.T) {
	r := newGraphRig(t)
	ours, err := r.Capture(r.stream, nil, r.reduce)
	require.NoError(t, err)
	capturer := r.stream.Raw().(device.Capturer)
	theirs, err := r.AnnounceCapture(r.stream, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(capturer.BeginCapture(), r.reduce(theirs)))
	exec, err := capturer.EndCapture()
	require.NoError(t, errors.Join(err, theirs.EndCapture()))

	require.Error(t, r.abortBriefly())
	require.NoError(t, poll.For(time.Minute, func() (bool, error) { return friend.Of(ours).Destroyed(), nil }))
	err = r.abortBriefly()
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "are destroyed: graph 2 (the application's)")
	require.NoError(t, exec.Close())
	assert.NotContains(t, r.fake.script(), "abort", "NCCL is not asked while the graph may exist")
	require.NoError(t, theirs.Close())
	assert.NoError(t, r.comm.Abort(t.Context()))
}

func TestAbortNamesAGraphOfOursThatCannotBeDestroyed(t *testing.T) {
	r := newGraphRig(t)
	g, err := r.Capture(r.stream, nil, r.reduce)
	require.NoError(t, err)
	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpCloseGraph {
			return errors.New("injected fault")
		}
		return nil
	})
	assert.ErrorContains(t, r.abortBriefly(), "are destroyed: graph 1")
	r.dev.Intercept(nil)
	require.NoError(t, g.Close())
	<-r.comm.Done()
}

func TestAbortDuringACaptureFailsIt(t *testing.T) {
	r := newGraphRig(t)
	_, err := r.Capture(r.stream, nil, func(g *alloc.Graph) error {
		require.NoError(t, r.reduce(g))
		assert.ErrorContains(t, r.abortBriefly(), "are destroyed: graph 1")
		return nil
	})
	<-r.comm.Done()
	assert.ErrorIs(t, err, comm.ErrAborted)
	assert.Zero(t, r.dev.Usage().Graphs)
}

func TestACommunicatorThatAGraphOutlastsIsNotFreed(t *testing.T) {
	for _, c := range []struct {
		running bool
		setting string
		freed   bool
	}{{false, "", true}, {true, "", false}, {true, "1", false}, {true, "0", true}} {
		t.Setenv("NCCL_GRAPH_REGISTER", c.setting)
		r := newGraphRig(t)
		g, err := r.Capture(r.stream, nil, r.reduce)
		require.NoError(t, err)
		if c.running {
			release, revoke := r.stream.Raw().(*sim.Stream).Hold(), r.fake.api.revoke
			r.fake.api.revoke = func(h Handle, flags int32) result {
				release()
				return revoke(h, flags)
			}
		}
		require.NoError(t, g.Launch(r.stream))
		require.NoError(t, r.comm.Abort(t.Context()))
		assert.Empty(t, r.comm.Segments())
		assert.Equal(t, c.freed, strings.Contains(fmt.Sprint(r.fake.script()), "abort"), "%+v", c)
	}
}

func TestLoadTurnsGraphRegistrationOffUnlessItIsSet(t *testing.T) {
	for setting, want := range map[string]string{"": "0", "1": "1"} {
		t.Setenv(graphRegister, setting)
		_, err := Load(filepath.Join(t.TempDir(), "absent.so"))
		require.ErrorIs(t, err, ErrNotFound)
		assert.Equal(t, want, os.Getenv(graphRegister))
	}
}

package graphexec

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc/internal/fence"
	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

var errBroken = errors.New("it is broken")

func succeed() error { return nil }

type rig struct {
	Exec
	dev      *sim.Device
	stream   *sim.Stream
	timeline *fence.Timeline
}

func newRig(t *testing.T) *rig {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	stream, err := dev.NewStream()
	require.NoError(t, err)
	return &rig{dev: dev, stream: stream.(*sim.Stream), timeline: fence.NewTimeline(stream)}
}

func captured(t *testing.T) *rig {
	r := newRig(t)
	require.NoError(t, r.Capture(r.stream, succeed))
	return r
}

func (r *rig) launch() error { return r.Launch(r.stream, r.timeline, new(Order), succeed) }

func TestAGraphIsBusyUntilItsLaunchesOnAllStreamsHaveFinished(t *testing.T) {
	r := captured(t)
	finish := r.stream.Hold()
	assert.False(t, r.Busy())
	require.NoError(t, r.launch())
	other := r.dev.DefaultStream()
	require.NoError(t, r.Launch(other, fence.NewTimeline(other), new(Order), succeed))
	var found wait.Blockers
	r.PollLaunches(&found)
	assert.Equal(t, wait.Blockers{Streams: []device.StreamID{r.stream.ID()}, Waiting: true}, found)
	finish()
	assert.False(t, r.Busy())
}

func TestALaunchIsBusyWhileItIsCheckedAndNotAfterItIsRefused(t *testing.T) {
	r := captured(t)
	r.stream.Hold()
	assert.ErrorIs(t, r.Launch(r.stream, r.timeline, new(Order), func() error {
		assert.True(t, r.Busy())
		return errBroken
	}), errBroken)
	assert.False(t, r.Busy())
	assert.ErrorIs(t, newRig(t).launch(), device.ErrInvalid, "nothing has been captured")
}

func TestALaunchNeedsEveryRequirement(t *testing.T) {
	for _, c := range []struct{ first, second, want error }{
		{nil, nil, nil},
		{device.ErrClosed, nil, device.ErrClosed},
		{nil, errBroken, errBroken},
		{errBroken, device.ErrClosed, errBroken},
	} {
		r := captured(t)
		r.Require(func() error { return c.first })
		r.Require(func() error { return c.second })
		assert.Equal(t, c.want, r.CheckRequirements())
		assert.ErrorIs(t, r.launch(), c.want)
	}
}

func TestACaptureThatFailsEndsAndLeavesAGraphToDestroy(t *testing.T) {
	for name, c := range map[string]struct {
		record func(*rig) error
		want   error
	}{
		"the recording fails":    {func(*rig) error { return errBroken }, errBroken},
		"the graph is destroyed": {(*rig).Destroy, device.ErrClosed},
		"a requirement fails": {func(r *rig) error {
			r.Require(func() error { return errBroken })
			return nil
		}, errBroken},
	} {
		r := newRig(t)
		assert.ErrorIs(t, r.Capture(r.stream, func() error { return c.record(r) }), c.want, name)
		assert.NoError(t, r.stream.Synchronize(t.Context()), name)
		assert.False(t, r.Destroyed(), name)
		assert.NoError(t, r.Destroy(), name)
		assert.Zero(t, r.dev.Usage().Graphs, name)
	}
}

func TestACaptureEndsEvenIfTheRecordingPanics(t *testing.T) {
	r := newRig(t)
	assert.Panics(t, func() { _ = r.Capture(r.stream, func() error { panic("a bug of the program's") }) })
	assert.NoError(t, r.stream.Synchronize(t.Context()))
}

func TestAFailedDestroyStopsLaunchesAndCanBeTriedAgain(t *testing.T) {
	r := captured(t)
	r.dev.Intercept(func(sim.Call) error { return errBroken })
	assert.ErrorIs(t, r.Destroy(), errBroken)
	r.dev.Intercept(nil)
	assert.False(t, r.Destroyed())
	assert.ErrorIs(t, r.launch(), device.ErrClosed)
	assert.NoError(t, r.Destroy())
	assert.True(t, r.Destroyed())
}

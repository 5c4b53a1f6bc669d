package comm_test

import (
	"bytes"
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
)

// world is a job of host devices, one for each member.
type world struct {
	segalloc.Devices
	t *testing.T
}

func newWorld(t *testing.T, size int) world {
	devices, err := segalloc.OpenAll(segalloc.Host, size)
	require.NoError(t, err)
	t.Cleanup(func() {
		for _, h := range devices.Hooks() {
			_ = h.Close(context.Background()) // it repeats failures that the test has caused
			assert.Equal(t, h.Stats().Registrations, h.Stats().Deregistrations)
		}
		assert.NoError(t, devices.Close())
	})
	return world{devices, t}
}

// group has a timeout that is for the fake clock.
func (w world) group(members ...int) comm.Ranks {
	return w.groupWith(members, comm.WithTimeout(timeout))
}

func (w world) groupWith(members []int, options ...comm.Option) comm.Ranks {
	var ranks []*hooks.Hooks
	for _, member := range members {
		ranks = append(ranks, w.Devices[member].Hooks)
	}
	if len(members) < len(w.Devices) {
		options = append(options, comm.WithMembers(members...), comm.WithLink(nil))
	}
	g, err := local.New(w.t.Context(), ranks, options...)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { assert.NoError(w.t, g.Abort(context.Background())) })
	return g
}

// block returns n bytes that are each 1<<member.
func (w world) block(member, n int) alloc.Block {
	b, err := w.Devices[member].Alloc(device.Size(n), nil)
	require.NoError(w.t, err)
	require.NoError(w.t, w.Devices[member].DefaultStream().Fill(b, 1<<member))
	return b
}

func (w world) expect(member int, b alloc.Block, want byte) {
	w.t.Helper()
	got := make([]byte, b.Size())
	require.NoError(w.t, w.Devices[member].DefaultStream().Download(w.t.Context(), got, b))
	assert.Equal(w.t, bytes.Repeat([]byte{want}, len(got)), got, "member %d", member)
}

// hold stops every default stream until release.
func (w world) hold() (release func()) {
	released := make(chan struct{})
	for _, m := range w.Devices {
		require.NoError(w.t, m.DefaultStream().Raw().(*host.Stream).Launch(func() error { <-released; return nil }))
	}
	return func() { close(released) }
}

func (w world) finish(works []*comm.Work, err error) {
	w.t.Helper()
	require.NoError(w.t, err)
	for _, work := range works {
		if work != nil {
			require.NoError(w.t, work.Wait(w.t.Context()))
		}
	}
}

func maskOf(members []int) (mask byte) {
	for _, member := range members {
		mask |= 1 << member
	}
	return mask
}

func memberOf(c *comm.Comm) int { return c.Members()[c.Rank()] }

// sums checks that a group works, and has the members that it says.
func (w world) sums(g comm.Ranks) {
	w.t.Helper()
	var calls []comm.Call
	for _, c := range g {
		calls = append(calls, comm.Call{Comm: c, Ops: []comm.Op{reduction(w.block(memberOf(c), 8))}})
	}
	w.finish(comm.Together(w.t.Context(), calls...))
	for i, c := range g {
		w.expect(memberOf(c), calls[i].Ops[0].Recv, maskOf(c.Members()))
	}
}

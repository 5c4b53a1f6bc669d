package segalloc_test

import (
	"cmp"
	"errors"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

func TestEightDevicesFromOneGoroutine(t *testing.T) {
	const n = 8
	devices, err := segalloc.OpenAll(segalloc.Host, n, alloc.WithHistory(10))
	require.NoError(t, err)
	ranks, err := local.New(t.Context(), devices.Hooks(), comm.WithDumpDir(t.TempDir()))
	require.NoError(t, err)
	calls := make([]comm.Call, n)
	for i, m := range devices {
		send, sendErr := m.Alloc(1, nil)
		recv, recvErr := m.Alloc(n, nil)
		_, pinnedErr := m.HostPool().Alloc(1, nil)
		require.NoError(t, errors.Join(sendErr, recvErr, pinnedErr, m.DefaultStream().Fill(send, byte(10+i))))
		calls[i] = comm.Call{Comm: ranks[i], Ops: []comm.Op{{Kind: comm.AllGather, Send: send, Recv: recv}}}
	}
	works, err := comm.Together(t.Context(), calls...)
	require.NoError(t, err)
	for i, m := range devices {
		got := make([]byte, n)
		require.NoError(t, errors.Join(works[i].Before(nil), m.DefaultStream().Download(t.Context(), got, calls[i].Ops[0].Recv)))
		assert.Equal(t, []byte{10, 11, 12, 13, 14, 15, 16, 17}, got)
	}

	snap := append(devices[1:n:n], devices[0]).Snapshot()
	require.Len(t, snap.Segments, n)
	assert.Len(t, snap.HostSegments, n)
	assert.Equal(t, snapshot.Segalloc, snap.Source)
	assert.Len(t, snap.HostEvents, 2*n)
	assert.True(t, slices.IsSortedFunc(snap.HostEvents, func(x, y trace.Event) int { return cmp.Compare(x.UnixMicro, y.UnixMicro) }))
	for i, seg := range snap.Segments {
		assert.Equal(t, i, snap.Devices[i].Ordinal)
		assert.Equal(t, i, snap.Traces[i].Device)
		assert.Equal(t, i, seg.Device)
		assert.Equal(t, []string{ranks[i].Name()}, seg.Registered)
	}

	require.NoError(t, devices.Close())
	for i, m := range devices {
		assert.ErrorIs(t, ranks[i].Err(), alloc.ErrClosed)
		_, err := m.Device().NewStream()
		assert.ErrorIs(t, err, alloc.ErrClosed)
	}
}

func TestOpenAllArguments(t *testing.T) {
	one, err := segalloc.OpenAll(segalloc.Sim, 0)
	require.NoError(t, err)
	assert.Len(t, one, 1)
	assert.NoError(t, one.Close())
	_, err = segalloc.OpenAll(segalloc.Sim, -1)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	_, err = segalloc.OpenAll("tape", 2)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestNoDevices(t *testing.T) {
	var none segalloc.Devices
	assert.Empty(t, none.Snapshot().Segments)
	assert.NotNil(t, none.Logger())
	assert.ErrorIs(t, none.Dump(filepath.Join(t.TempDir(), "x")), alloc.ErrInvalid)
	assert.NoError(t, none.Close())
}

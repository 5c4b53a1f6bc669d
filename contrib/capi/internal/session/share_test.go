package session

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/ipc"
	"github.com/segalloc/segalloc/streamalloc"
)

// newSharing returns a session on a host device that can export its memory, as none from Open can.
func newSharing(t *testing.T) *Session {
	dev, err := host.Open(host.Config{Shareable: true})
	require.NoError(t, err)
	a, err := alloc.New(dev)
	require.NoError(t, err)
	s := &Session{Allocator: streamalloc.New(a), Memory: &segalloc.Memory{Allocator: a}, exporter: ipc.NewExporter(a)}
	t.Cleanup(func() { assert.NoError(t, errors.Join(s.exporter.Close(), a.Close(), dev.Close())) })
	return s
}

func TestABlockIsSharedAndImported(t *testing.T) {
	owner, r := newSharing(t), newRig(t, segalloc.Host, "")
	first, err := owner.Alloc(1000, 0)
	require.NoError(t, err)
	p, err := owner.Alloc(1000, 0)
	require.NoError(t, err)
	text, offset, err := owner.Share(p + 999)
	require.NoError(t, err)
	assert.Equal(t, p, first.Add(offset))
	neighbours, _, err := owner.Share(first)
	require.NoError(t, err)
	assert.NotEqual(t, text, neighbours)

	start, err := r.Import(text)
	require.NoError(t, err)
	imported, err := r.Memory.Device().(*host.Device).Bytes(start.Add(offset), 1)
	require.NoError(t, err)
	own, err := owner.Memory.Bytes(owner.Lookup(p))
	require.NoError(t, err)
	imported[0] = 5
	assert.EqualValues(t, 5, own[0])
	assert.Zero(t, r.Memory.Stats().ReservedBytes.All.Current)
	require.NoError(t, r.Unimport(start))
	assert.ErrorIs(t, r.Unimport(start), alloc.ErrInvalid)

	_, err = r.Import(text)
	require.NoError(t, err)
	assert.NoError(t, r.close(), "with an import left")
}

func TestCloseLetsGoOfTheBlocksThatAreStillImported(t *testing.T) {
	owner, r := newSharing(t), newRig(t, segalloc.Host, "")
	p, err := owner.Alloc(1000, 0)
	require.NoError(t, err)
	text, _, err := owner.Share(p)
	require.NoError(t, err)
	_, err = r.Import(text)
	require.NoError(t, err)
	require.NoError(t, errors.Join(r.close(), owner.Free(p)))
	assert.Eventually(t, func() bool {
		return owner.Memory.EmptyCache() == nil && owner.Memory.Stats().ReservedBytes.All.Current == 0
	}, 10*time.Second, time.Millisecond)
}

func TestCloseDoesNotWaitForAnotherProcessToUnimport(t *testing.T) {
	owner, r := newSharing(t), newRig(t, segalloc.Host, "")
	owner.id, owner.Memory.Hooks = newID(), hooks.New(owner.Memory.Allocator)
	var table Table
	table.open.put(owner.id, owner)
	p, err := owner.Alloc(1000, 0)
	require.NoError(t, err)
	text, _, err := owner.Share(p)
	require.NoError(t, err)
	start, err := r.Import(text)
	require.NoError(t, err)
	assert.NoError(t, table.Close(owner.id))
	assert.NoError(t, r.Unimport(start))
}

//go:build linux

package peer_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// takeSpanning gives the rank blocks of n bytes that span pages, and has its communicator take their pool.
func (r *rank) takeSpanning(n device.Size) {
	p, err := r.NewPool("paged", alloc.ByInvitation())
	require.NoError(r.t, err)
	send, recv := pagetest.Spanning(r.t, r.Allocator, p, r.stream), pagetest.Spanning(r.t, r.Allocator, p, r.stream)
	r.send, r.recv = pagetest.Across(r.t, r.Allocator, send, n), pagetest.Across(r.t, r.Allocator, recv, n)
	require.NoError(r.t, r.comm.AddPool(r.t.Context(), p))
}

// noise returns bytes that differ with the rank, and from place to place, so that pages in the wrong order show.
func noise(rank int, n device.Size) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(rank)}).Read(data) // It cannot fail.
	return data
}

// swapNoise has two ranks swap their blocks, and reads the other's through the mapping too.
func (r *rank) swapNoise() {
	ctx, other := r.t.Context(), 1-r.index
	got := make([]byte, r.recv.Size())
	assert.NoError(r.t, r.stream.Upload(r.send, noise(r.index, r.send.Size())))
	assert.NoError(r.t, outcome(r.t)(r.permute(swap...)))
	assert.NoError(r.t, r.stream.Download(ctx, got, r.recv))
	assert.True(r.t, bytes.Equal(noise(other, r.recv.Size()), got), "what rank %d has received", r.index)

	assert.NoError(r.t, r.comm.Barrier(ctx, r.stream))
	theirs, n, err := r.buffer.Memory(other)
	assert.NoError(r.t, errors.Join(err, r.stream.Raw().Download(ctx, got, theirs)))
	assert.True(r.t, bytes.Equal(noise(r.index, n), got), "what rank %d sees of the other's block", r.index)
}

func TestABlockThatSpansPagesComesByEveryRoute(t *testing.T) {
	for places, route := range map[string]device.Route{"a1 a1": device.Direct, "a1 a2": device.ByDescriptor, "a1X b1X": device.ByFabric} {
		t.Run(route.String(), func(t *testing.T) {
			w := newWorld(t, places)
			for _, r := range w {
				r.takeSpanning(5 * device.MiB)
			}
			require.Equal(t, route, w.mapped()[0].buffer.Route(1))
			w.each((*rank).swapNoise)
		})
	}
}

func TestAFaultAmongThePagesLeaksNothing(t *testing.T) {
	w := newWorld(t, "a1 a2")
	for _, r := range w {
		r.takeSpanning(size)
	}
	for failAt := 1; ; failAt++ {
		calls, reservations := 0, w[1].gpu.reservations.Load()
		w[1].gpu.fault = func(string, device.Route) error {
			if calls++; calls == failAt {
				return errInjected
			}
			return nil
		}
		errs := w.tryMap()
		if calls < failAt {
			require.NoError(t, errors.Join(errs...))
			assert.Equal(t, 8, calls, "a signal page, three exports, a reservation and three imports")
			break
		}
		assert.ErrorAs(t, errs[0], new(*peer.MapError))
		assert.ErrorIs(t, errs[1], errInjected)
		assert.Zero(t, w[0].gpu.mappings()+w[1].gpu.mappings())
		assert.Equal(t, reservations, w[1].gpu.reservations.Load())
	}
	w[1].gpu.fault = nil
	w.checkPermute(swap...)
}

func TestABufferKeepsThePagesOfAFreedBlock(t *testing.T) {
	w := newWorld(t, "a1 a2")
	r := w[1]
	p, err := r.NewPool("not taken, so it goes on paging", alloc.ByInvitation())
	require.NoError(t, err)
	r.recv = pagetest.Spanning(t, r.Allocator, p, r.stream)
	marked := pagetest.Across(t, r.Allocator, r.recv, size)
	w.mapped()
	require.NoError(t, errors.Join(r.stream.Fill(marked, 1), r.Free(r.recv), r.EmptyCache()))

	next := pagetest.Spanning(t, r.Allocator, p, r.stream)
	require.NoError(t, errors.Join(r.stream.Fill(next, 2), r.stream.Synchronize(t.Context())))
	theirs, _, err := w[0].buffer.Memory(1)
	require.NoError(t, err)
	got := make([]byte, size)
	require.NoError(t, w[0].stream.Raw().Download(t.Context(), got, theirs.Add(device.Size(marked.Ptr()-r.recv.Ptr()))))
	assert.Equal(t, bytes.Repeat([]byte{1}, len(got)), got)
	assert.GreaterOrEqual(t, p.Stats().ReservedBytes.All.Current, 2*pagetest.Size)
}

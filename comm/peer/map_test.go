//go:build linux

package peer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
)

func failing(call string, route device.Route, err error) func(string, device.Route) error {
	return func(c string, r device.Route) error {
		if c == call && r == route {
			return err
		}
		return nil
	}
}

func TestRanksAgreeOnTheirDomains(t *testing.T) {
	refused := errors.ErrUnsupported
	for _, c := range []struct {
		name, places string
		fault        func(string, device.Route) error // of rank 1
		routes       []string                         // from each rank: direct, socket, fabric or none
	}{
		{"one machine", "a1 a2 a1", nil, []string{"-sd", "s-s", "ds-"}},
		{"interleaved machines", "a1 b1 a2 b2", nil, []string{"--s-", "---s", "s---", "-s--"}},
		{"interleaved racks", "a1X b1Y c1X d1Y a2X", nil, []string{"--f-s", "---f-", "f---f", "-f---", "s-f--"}},
		{"a fabric export is refused", "a1X b1X a2X", failing("export", device.ByFabric, refused), []string{"--s", "---", "s--"}},
		{"a fabric import fails", "a1X b1X c1X a2X", failing("import", device.ByFabric, errInjected), []string{"---s", "----", "----", "s---"}},
		{"the other rack keeps its fabric", "a1X b1X c1Y d1Y", failing("import", device.ByFabric, refused), []string{"----", "----", "---f", "--f-"}},
		{"a descriptor is refused", "a1 a2 a1", failing("import", device.ByDescriptor, refused), []string{"--d", "---", "d--"}},
		{"no peer access", "a1 a1 a2", failing("import", device.Direct, refused), []string{"---", "---", "---"}},
		{"no counters", "a1 a2 a3", failing("signal page", 0, refused), []string{"-ss", "s-s", "ss-"}},
		{"one rank", "a1", nil, []string{"-"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			w := newWorld(t, c.places)
			w[min(1, len(w)-1)].gpu.fault = c.fault
			for _, r := range w.mapped() {
				routes, pages := "", 1
				var domain []int
				for _, other := range w {
					route := r.buffer.Route(other.index)
					routes += string("-dsf"[route])
					if r.buffer.Copies(other.index) {
						assert.Contains(t, []device.Route{device.Direct, device.ByDescriptor}, route)
						pages++
					}
					if route == 0 && other != r {
						_, _, err := r.buffer.Memory(other.index)
						assert.ErrorIs(t, err, alloc.ErrInvalid)
						continue
					}
					domain = append(domain, other.index)
					r.writeTo(other)
				}
				assert.Equal(t, c.routes[r.index], routes)
				assert.Equal(t, domain, r.buffer.Domain())
				assert.LessOrEqual(t, r.gpu.mappings(), len(domain)-1+pages, "what came by a dropped route is unmapped")
			}
			w.checkPermute(ring(len(w), 1)...)
			w.each(func(r *rank) { assert.NoError(t, r.buffer.Close(t.Context())) })
		})
	}
}

// writeTo does what a kernel of the user's would.
func (r *rank) writeTo(other *rank) {
	p, n, err := r.buffer.Memory(other.index)
	require.NoError(r.t, err)
	value := byte(1 + r.index<<4 + other.index)
	require.NoError(r.t, errors.Join(r.stream.Raw().Fill(p, value, n), r.stream.Synchronize(r.t.Context())))
	assert.True(r.t, other.holds(other.recv, value), "from %d to %d", r.index, other.index)
}

func TestAFaultOnOneRankIsAnErrorOnAllAndLeaksNothing(t *testing.T) {
	w := newWorld(t, "a1X a1X a2X b1X")
	require.NoError(t, w[0].comm.Err())
	before := -1
	for failAt := 1; ; failAt++ {
		calls := 0
		w[1].gpu.fault = func(string, device.Route) error {
			if calls++; calls == failAt {
				return device.ErrOutOfMemory
			}
			return nil
		}
		errs := w.tryMap()
		if calls < failAt {
			require.NoError(t, errors.Join(errs...))
			assert.Equal(t, 11, calls, "a signal page, five exports and five imports")
			break
		}
		for i, err := range errs {
			if other, ok := errors.AsType[*peer.MapError](err); i == 1 {
				assert.ErrorIs(t, err, device.ErrOutOfMemory)
			} else if assert.True(t, ok, "fault %d: %v", failAt, err) {
				assert.Equal(t, 1, other.Rank)
				assert.Contains(t, other.Reason, "out of memory")
			}
			assert.Zero(t, w[i].gpu.mappings())
		}
		if before < 0 { // the communicator has its scratch memory by now
			before = descriptors(t)
		}
		assert.Equal(t, before, descriptors(t))
	}
	w.checkPermute(ring(4, 1)...)
}

func TestABadBlockOnOneRankIsAnErrorOnAll(t *testing.T) {
	w := newWorld(t, "a1 a2")
	good, freed := w[0].recv, w[0].alloc(size)
	require.NoError(t, w[0].Free(freed))
	onHost, err := w[0].HostPool().Alloc(size, nil)
	require.NoError(t, err)
	for block, want := range map[alloc.Block]error{{}: alloc.ErrInvalid, onHost: alloc.ErrInvalid, freed: alloc.ErrFreed, w[1].send: alloc.ErrForeign} {
		w[0].recv = block
		errs := w.tryMap()
		assert.ErrorIs(t, errs[0], want)
		assert.ErrorAs(t, errs[1], new(*peer.MapError))
	}
	w[0].recv = good
	w.mapped().checkPermute(swap...)
}

func TestGivingUpOnMapFailsTheGroup(t *testing.T) {
	w := newWorld(t, "a1 a2")
	ctx, cancel := context.WithCancel(t.Context())
	w[0].gpu.fault = func(call string, _ device.Route) error {
		if call == "import" {
			cancel()
		}
		return nil
	}
	w.each(func(r *rank) {
		_, err := peer.Map([]context.Context{ctx, t.Context()}[r.index], r.comm, r.recv, r.options...)
		assert.Error(t, err)
		assert.Error(t, r.comm.Err())
	})
}

func TestABufferKeepsItsMemoryUntilEveryRankHasClosed(t *testing.T) {
	w := newWorld(t, "a1 a2")
	r := w[1]
	pool, err := r.NewPool("buffers")
	require.NoError(t, err)
	r.recv, err = pool.Alloc(20*device.MiB, r.stream)
	require.NoError(t, err)
	w.mapped()
	require.NoError(t, r.Free(r.recv))

	closed := make(chan error)
	go func() { closed <- r.buffer.Close(t.Context()) }()
	assert.Never(t, func() bool { return errors.Is(r.buffer.Err(), alloc.ErrClosed) }, 50*time.Millisecond, time.Millisecond)
	assert.ErrorContains(t, pool.Pause(t.Context(), alloc.DiscardContents), "peer buffer")
	require.NoError(t, pool.EmptyCache())
	assert.Equal(t, 20*device.MiB, pool.Stats().ReservedBytes.All.Current)

	require.NoError(t, errors.Join(w[0].buffer.Close(t.Context()), <-closed))
	again, err := pool.Alloc(20*device.MiB, r.stream)
	require.NoError(t, err)
	assert.Equal(t, r.recv.Ptr(), again.Ptr())
	assert.NoError(t, pool.Pause(t.Context(), alloc.DiscardContents))

	_, _, err = r.buffer.Memory(0)
	assert.ErrorIs(t, err, alloc.ErrClosed)
	_, err = w[0].permute(swap...)
	assert.ErrorIs(t, err, alloc.ErrClosed)
	assert.NoError(t, errors.Join(r.buffer.Close(t.Context()), r.comm.Err()))
}

func TestBuffersCanShareASegment(t *testing.T) {
	for _, places := range []string{"a1 a1", "a1 a2"} {
		t.Run(places, func(t *testing.T) {
			w := newWorld(t, places).mapped()
			first := []*peer.Buffer{w[0].buffer, w[1].buffer}
			for _, r := range w {
				r.recv = r.alloc(size)
			}
			w.mapped().each(func(r *rank) { assert.NoError(t, first[r.index].Close(t.Context())) })
			w.checkPermute(swap...)
		})
	}
}

func TestDevicesThatShareNothingUseTheCommunicator(t *testing.T) {
	var w world
	var all []*hooks.Hooks
	for i := range 3 {
		dev, err := host.Open(host.Config{Ordinal: i})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, dev.Close()) })
		w = append(w, newRank(t, i, struct{ device.Device }{dev}))
		all = append(all, hooks.New(w[i].Allocator))
	}
	w.join(t, all)
	defer w.end()
	for _, r := range w.mapped() {
		assert.Equal(t, []int{r.index}, r.buffer.Domain())
	}
	w.checkPermute(ring(3, 1)...)
	w.checkPermute(pair(0, 0))
}

func TestBadArgumentsAreErrors(t *testing.T) {
	r := newWorld(t, "a1").mapped()[0]
	_, err := peer.Map(t.Context(), nil, r.recv)
	assert.ErrorIs(t, err, alloc.ErrInvalid)
	for _, rank := range []int{-1, 1} {
		_, _, err := r.buffer.Memory(rank)
		assert.ErrorIs(t, err, alloc.ErrInvalid, "rank %d", rank)
	}
}

// quitting is a group whose last exchange of a Map gets through, but fails.
type quitting struct {
	*comm.Comm
	exchanges int
}

func (*quitting) Fail(error) {} // so that only the signal page can tell

func (g *quitting) Exchange(ctx context.Context, data []byte) ([][]byte, error) {
	all, err := g.Comm.Exchange(ctx, data)
	if g.exchanges++; g.exchanges == 3 {
		return nil, errInjected
	}
	return all, err
}

func TestARankWhoseMapFailsAtTheEndHasNotDiedAndKeepsItsBlock(t *testing.T) {
	w := newWorld(t, "a1 a2")
	errs := make([]error, 2)
	w.each(func(r *rank) {
		g := []peer.Group{r.comm, &quitting{Comm: r.comm}}[r.index]
		r.buffer, errs[r.index] = peer.MapOver(t.Context(), g, r.recv, r.options...)
	})
	require.NoError(t, errs[0])
	assert.ErrorIs(t, errs[1], errInjected)
	require.Eventually(t, func() bool { return w[0].buffer.Err() != nil }, time.Minute, time.Millisecond)
	assert.ErrorContains(t, w[0].buffer.Err(), "rank 1 has aborted")
	require.NoError(t, errors.Join(w[1].Free(w[1].recv), w[1].EmptyCache()))
	assert.NotEqual(t, w[1].recv.Ptr(), w[1].alloc(size).Ptr(), "rank 0 has it mapped")
}

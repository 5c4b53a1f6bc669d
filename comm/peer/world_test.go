//go:build linux

package peer_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/peer"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
)

const size = 4 * device.KiB

var errInjected = errors.New("injected fault")

// gpu is a host device with fabric handles, faults, and a count of what sharing holds.
type gpu struct {
	*host.Device
	fabric *sync.Map                               // the world's direct handles, by fabric handle
	fault  func(call string, r device.Route) error // set before use
	held   sync.Map                                // from address to *atomic.Int32

	reservations atomic.Int32 // the allocator's too
}

func (g *gpu) check(call string, r device.Route) error {
	if g.fault == nil {
		return nil
	}
	return g.fault(call, r)
}

func (g *gpu) hold(p device.Ptr, err error) (device.Ptr, error) {
	if err == nil {
		n, _ := g.held.LoadOrStore(p, new(atomic.Int32))
		n.(*atomic.Int32).Add(1)
	}
	return p, err
}

func (g *gpu) unhold(p device.Ptr) {
	if n, ok := g.held.Load(p); ok && n.(*atomic.Int32).Add(-1) == 0 {
		g.held.Delete(p)
	}
}

func (g *gpu) mappings() (n int) {
	for range g.held.Range {
		n++
	}
	return n
}

func (g *gpu) Unmap(p device.Ptr) error     { g.unhold(p); return g.Device.Unmap(p) }
func (g *gpu) UnmapHost(p device.Ptr) error { g.unhold(p); return g.Device.UnmapHost(p) }

func (g *gpu) MapShared(n device.Size) (device.Ptr, error) {
	if err := g.check("signal page", 0); err != nil {
		return 0, err
	}
	return g.hold(g.Device.MapShared(n))
}

func (g *gpu) Export(p device.Ptr, r device.Route) (device.Handle, error) {
	if err := g.check("export", r); err != nil {
		return device.Handle{}, err
	}
	if r != device.ByFabric {
		return g.Device.Export(p, r)
	}
	direct, err := g.Device.Export(p, device.Direct)
	h := device.Handle{Route: r, Size: direct.Size}
	binary.BigEndian.PutUint64(h.Fabric[56:], uint64(p))
	g.fabric.Store(h.Fabric, direct)
	return h, err
}

func (g *gpu) Import(h device.Handle) (device.Ptr, error) {
	if err := g.check("import", h.Route); err != nil {
		return 0, err
	}
	return g.hold(g.Device.Import(g.resolve(h)))
}

func (g *gpu) ImportAt(at device.Ptr, h device.Handle) error {
	if err := g.check("import", h.Route); err != nil {
		return err
	}
	_, err := g.hold(at, g.Device.ImportAt(at, g.resolve(h)))
	return err
}

// resolve returns the direct handle that a fabric handle stands for, and any other as it is.
func (g *gpu) resolve(h device.Handle) device.Handle {
	if direct, ok := g.fabric.Load(h.Fabric); ok {
		return direct.(device.Handle)
	}
	return h
}

func (g *gpu) Reserve(n device.Size) (device.Ptr, error) {
	if err := g.check("reserve", 0); err != nil {
		return 0, err
	}
	g.reservations.Add(1)
	return g.Device.Reserve(n)
}

func (g *gpu) Unreserve(p device.Ptr) error { g.reservations.Add(-1); return g.Device.Unreserve(p) }

// rank is one of a world, with a block to map and one to send from.
type rank struct {
	*alloc.Allocator
	t          *testing.T
	index      int
	gpu        *gpu
	comm       *comm.Comm
	stream     *alloc.Stream
	options    []peer.Option
	send, recv alloc.Block
	buffer     *peer.Buffer
}

type world []*rank

// newWorld takes a word a rank: its machine, its process, and then its rack if it has one.
// Once the test is over, nothing of a buffer may be left.
func newWorld(t *testing.T, places string) world {
	before, fabric := descriptors(t), new(sync.Map)
	var w world
	var all []*hooks.Hooks
	for i, place := range strings.Fields(places) {
		dev, err := host.Open(host.Config{Ordinal: i, Shareable: true})
		require.NoError(t, err)
		g := &gpu{Device: dev, fabric: fabric}
		r := newRank(t, i, g)
		r.gpu, r.options = g, []peer.Option{peer.At(place[:1], place[:2]), peer.WithFabric(func(device.Info) (f device.Fabric, err error) {
			if copy(f.Cluster[5:], place[2:]) == 0 {
				err = errors.ErrUnsupported
			}
			return f, err
		})}
		w, all = append(w, r), append(all, hooks.New(r.Allocator))
	}
	w.join(t, all)
	t.Cleanup(func() {
		w.end()
		for _, r := range w {
			assert.Zero(t, r.gpu.mappings(), "rank %d", r.index)
			assert.Zero(t, r.gpu.reservations.Load(), "rank %d", r.index)
			assert.NoError(t, r.gpu.Close())
		}
		assert.Zero(t, peer.DirectOffers())
		assert.Equal(t, before, descriptors(t))
	})
	return w
}

func newRank(t *testing.T, index int, dev device.Device) *rank {
	a, err := alloc.New(dev)
	require.NoError(t, err)
	return rankOn(t, index, a)
}

func rankOn(t *testing.T, index int, a *alloc.Allocator) *rank {
	r := &rank{Allocator: a, t: t, index: index}
	var err error
	r.stream, err = a.NewStream()
	require.NoError(t, err)
	r.send = r.alloc(size)
	r.alloc(device.Size(index) * 512) // so that offsets differ
	r.recv = r.alloc(size)
	return r
}

func (w world) join(t *testing.T, all []*hooks.Hooks) {
	comms, err := local.New(t.Context(), all, comm.WithDumpDir(t.TempDir()), comm.WithTimeout(30*time.Second))
	require.NoError(t, err)
	for i, r := range w {
		r.comm = comms[i]
	}
}

// end closes what the test has left open.
func (w world) end() {
	w.each(func(r *rank) {
		if r.buffer != nil {
			assert.NotErrorIs(r.t, r.buffer.Close(context.Background()), alloc.ErrBusy)
		}
	})
	w.each(func(r *rank) {
		assert.NoError(r.t, r.comm.Abort(context.Background()))
		assert.NoError(r.t, r.Close())
	})
}

// descriptors counts the sockets and the files in memory that are open.
func descriptors(t *testing.T) (n int) {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, e := range entries {
		if name, _ := os.Readlink("/proc/self/fd/" + e.Name()); strings.HasPrefix(name, "socket:") || strings.HasPrefix(name, "/memfd:") {
			n++
		}
	}
	return n
}

// each calls f on every rank at once.
func (w world) each(f func(*rank)) {
	var wg sync.WaitGroup
	for _, r := range w {
		wg.Go(func() { f(r) })
	}
	wg.Wait()
}

func (w world) tryMap() []error {
	errs := make([]error, len(w))
	w.each(func(r *rank) { r.buffer, errs[r.index] = peer.Map(r.t.Context(), r.comm, r.recv, r.options...) })
	return errs
}

func (w world) mapped() world {
	require.NoError(w[0].t, errors.Join(w.tryMap()...))
	return w
}

// permute enqueues one on every rank.
func (w world) permute(pairs ...comm.Pair) []*peer.Work {
	works, errs := make([]*peer.Work, len(w)), make([]error, len(w))
	w.each(func(r *rank) { works[r.index], errs[r.index] = r.permute(pairs...) })
	require.NoError(w[0].t, errors.Join(errs...))
	return works
}

// checkPermute runs one with new data, and checks every rank's bytes.
func (w world) checkPermute(pairs ...comm.Pair) {
	t, want := w[0].t, make([]byte, len(w))
	for _, r := range w {
		require.NoError(t, errors.Join(r.stream.Fill(r.send, byte(10+r.index)), r.stream.Fill(r.recv, 0xff)))
	}
	for _, p := range pairs {
		want[p.To] = byte(10 + p.From)
	}
	for i, work := range w.permute(pairs...) {
		require.NoError(t, work.Wait(t.Context()))
		assert.True(t, w[i].holds(w[i].recv, want[i]), "rank %d after %v", i, pairs)
	}
}

func (r *rank) permute(pairs ...comm.Pair) (*peer.Work, error) {
	return r.buffer.Permute(r.t.Context(), r.send, r.recv, pairs, r.stream)
}

func (r *rank) alloc(n device.Size) alloc.Block {
	b, err := r.Alloc(n, r.stream)
	require.NoError(r.t, err)
	return b
}

func (r *rank) holds(b alloc.Block, value byte) bool {
	got := make([]byte, b.Size())
	assert.NoError(r.t, r.stream.Download(r.t.Context(), got, b))
	return bytes.Count(got, []byte{value}) == len(got)
}

// hold keeps a host stream busy until release is called, or the test ends.
func hold(t *testing.T, s device.Stream) (release func()) {
	ctx, release := context.WithCancel(t.Context())
	assert.NoError(t, s.(*host.Stream).Launch(func() error { <-ctx.Done(); return nil }))
	return release
}

func pair(from, to int) comm.Pair { return comm.Pair{From: from, To: to} }

var swap = []comm.Pair{pair(0, 1), pair(1, 0)}

func ring(n, step int) (pairs []comm.Pair) {
	for i := range n {
		pairs = append(pairs, pair(i, (i+step)%n))
	}
	return pairs
}

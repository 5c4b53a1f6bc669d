package alloc_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	KiB = device.KiB
	MiB = device.MiB
)

var (
	torch       = alloc.WithPolicy(alloc.Torch)
	noPages     = alloc.WithPages(false)
	shortWaits  = alloc.WithTimeout(30 * time.Millisecond)
	errInjected = errors.New("injected fault")
)

func eachPolicy(t *testing.T, test func(*testing.T, alloc.Option)) {
	for _, p := range []alloc.Policy{alloc.Lean, alloc.Tight, alloc.Torch} {
		t.Run(p.String(), func(t *testing.T) { test(t, alloc.WithPolicy(p)) })
	}
}

// rig is an allocator on a simulated device. It is checked after each step, and for leaks at the end.
type rig struct {
	*alloc.Allocator
	t   testing.TB
	dev *sim.Device
}

func newRig(t testing.TB, options ...alloc.Option) *rig { return newRigOf(t, 0, options...) }

func newRigOf(t testing.TB, capacity device.Size, options ...alloc.Option) *rig {
	dev, err := sim.Open(sim.Config{Capacity: capacity})
	require.NoError(t, err)
	a, err := alloc.New(dev, options...)
	require.NoError(t, err)
	t.Cleanup(func() {
		dev.Intercept(nil)
		assert.NoError(t, a.Close())
		assert.NoError(t, audit(a))
		assert.Zero(t, dev.Usage())
	})
	return &rig{a, t, dev}
}

func (r *rig) alloc(size device.Size) alloc.Block { return r.allocOn(size, nil) }

func (r *rig) allocOn(size device.Size, s *alloc.Stream) alloc.Block {
	r.t.Helper()
	b, err := r.Alloc(size, s)
	require.NoError(r.t, err)
	require.NoError(r.t, audit(r.Allocator))
	return b
}

func (r *rig) free(blocks ...alloc.Block) {
	r.t.Helper()
	for _, b := range blocks {
		require.NoError(r.t, r.Free(b))
		require.NoError(r.t, audit(r.Allocator))
	}
}

func (r *rig) stream() *alloc.Stream {
	s, err := r.NewStream()
	require.NoError(r.t, err)
	return s
}

func (r *rig) hold(s *alloc.Stream) (release func()) {
	release = s.Raw().(*sim.Stream).Hold()
	r.t.Cleanup(release)
	return release
}

func (r *rig) reserved() device.Size { return r.Stats().ReservedBytes.All.Current }

// place returns where a block starts, as "segment+offset".
func (r *rig) place(b alloc.Block) string {
	segments, err := r.SegmentsOf(b)
	require.NoError(r.t, err)
	return fmt.Sprintf("%d+%v", segments[0].ID, device.Size(b.Ptr()-segments[0].Addr))
}

// onCall runs f before the nth driver call of a kind from now, and returns its error from that call.
func (r *rig) onCall(op sim.Op, nth int, f func() error) {
	var mu sync.Mutex
	r.dev.Intercept(func(c sim.Call) error {
		mu.Lock()
		if c.Op == op {
			nth--
		}
		hit := c.Op == op && nth == 0
		mu.Unlock()
		if hit {
			return f()
		}
		return nil
	})
}

// audit checks the structures, and that the statistics equal the sums over a snapshot.
func audit(a *alloc.Allocator) error {
	stats, snap, err := a.Inspect()
	if err != nil {
		return err
	}
	for pool, s := range stats {
		if err := auditPool(pool, s, snap); err != nil {
			return fmt.Errorf("pool %q: %w", pool, err)
		}
	}
	return nil
}

func auditPool(pool string, stats alloc.Stats, snap *snapshot.Snapshot) error {
	var want alloc.Stats
	var end device.Ptr
	for _, seg := range snap.Segments {
		if pool != "" && seg.Pool != pool {
			continue
		}
		if seg.Addr < end {
			return fmt.Errorf("segment %v overlaps the one before", seg.Addr)
		}
		end = seg.Addr
		if !seg.Paused {
			add(&want.Segment, &want.ReservedBytes, seg.Small, seg.Size)
		}
		for _, b := range seg.Blocks {
			if b.Addr != end || b.Size <= 0 || b.Size%512 != 0 || b.Requested > b.Size {
				return fmt.Errorf("block %+v does not tile segment %v", b, seg.Addr)
			}
			end = end.Add(b.Size)
			if b.State == snapshot.Allocated {
				add(&want.Allocation, &want.AllocatedBytes, seg.Small, b.Size)
			}
			if b.State != snapshot.Inactive {
				add(&want.Active, &want.ActiveBytes, seg.Small, b.Size)
				add(new(alloc.BySize[int64]), &want.RequestedBytes, seg.Small, b.Requested)
			} else if len(seg.Blocks) > 1 && !seg.Expandable {
				add(&want.InactiveSplit, &want.InactiveSplitBytes, seg.Small, b.Size)
			}
		}
		if end != seg.Addr.Add(seg.Size) {
			return fmt.Errorf("the blocks do not fill segment %v", seg.Addr)
		}
	}
	if slices.ContainsFunc(snap.Segments, func(s snapshot.Segment) bool { return s.Expandable }) {
		want.Segment = stats.Segment // A snapshot joins pages, and leaves their aliases out.
	}
	for i, got := range gauges(&stats) {
		if sum := gauges(&want)[i]; got.Current != sum.Current || got.Peak < got.Current {
			return fmt.Errorf("gauge %d is %+v, and the snapshot sums to %d", i, got, sum.Current)
		}
	}
	return nil
}

func add(count *alloc.BySize[int64], bytes *alloc.BySize[device.Size], isSmall bool, size device.Size) {
	count.All.Current++
	bytes.All.Current += size
	if isSmall {
		count.Small.Current++
		bytes.Small.Current += size
	} else {
		count.Large.Current++
		bytes.Large.Current += size
	}
}

// gauges flattens the statistics that rise and fall.
func gauges(s *alloc.Stats) (all [27]alloc.Stat[int64]) {
	list := all[:0]
	for _, p := range []*alloc.BySize[int64]{&s.Allocation, &s.Active, &s.InactiveSplit, &s.Segment} {
		list = append(list, p.All, p.Small, p.Large)
	}
	for _, p := range []*alloc.BySize[device.Size]{&s.AllocatedBytes, &s.ActiveBytes, &s.RequestedBytes, &s.InactiveSplitBytes, &s.ReservedBytes} {
		for _, g := range []alloc.Stat[device.Size]{p.All, p.Small, p.Large} {
			list = append(list, alloc.Stat[int64]{Current: int64(g.Current), Peak: int64(g.Peak), Allocated: int64(g.Allocated), Freed: int64(g.Freed)})
		}
	}
	return all
}

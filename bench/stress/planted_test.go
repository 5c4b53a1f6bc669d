package stress_test

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/host"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/snapshot"
)

// Each test here misleads the real allocator or hooks into a fault. A run ends at
// its first finding, so only one that misses the fault takes this long.
const untilFound = time.Minute

type newGroup = func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error)

func requireFinding(t *testing.T, r *stress.Report, kind stress.Kind, text string) {
	t.Helper()
	require.Error(t, r.Err())
	require.True(t, slices.ContainsFunc(r.Findings, func(f stress.Finding) bool {
		return f.Kind == kind && strings.Contains(f.Message, text)
	}), "no %s with %q in\n%v", kind, text, r)
}

// before returns local groups, and calls f with rank 0's hooks before each is made.
func before(f func(*hooks.Hooks)) newGroup {
	return func(ctx context.Context, ranks []*hooks.Hooks, options ...comm.Option) (comm.Ranks, error) {
		f(ranks[0])
		return local.New(ctx, ranks, options...)
	}
}

// between returns local groups in which f stands between rank 0's hooks and the monitor.
func between(f func(comm.Engine, *hooks.Hooks) comm.Engine) newGroup {
	return func(ctx context.Context, ranks []*hooks.Hooks, options ...comm.Option) (comm.Ranks, error) {
		return local.New(ctx, ranks, append(options, comm.WithEngineWrapper(func(h *hooks.Hooks, _ string, e comm.Engine) comm.Engine {
			if h != ranks[0] {
				return e
			}
			return f(e, h)
		}))...)
	}
}

// hasty is a device that tells the allocator that work is done as soon as it asks. That fools the
// monitor too, so only the bytes can tell. It unmaps nothing, so that no stream crashes first.
type hasty struct{ *host.Device }

type hastyEvent struct{ device.Event }

func (d hasty) NewEvent() (device.Event, error) {
	e, err := d.Device.NewEvent()
	return hastyEvent{e}, err
}

// Reserve hides the device's method, so that hasty is no [device.Aliaser]: a page could not be mapped where the last was never unmapped.
func (hasty) Reserve() {}

func (hastyEvent) Done() (bool, error)   { return true, nil }
func (hasty) Unmap(device.Ptr) error     { return nil }
func (hasty) UnmapHost(device.Ptr) error { return nil }
func (hasty) Evict(device.Ptr) error     { return nil }

func TestPlantedEarlyReuseShowsInTheBytes(t *testing.T) {
	r := run(t, stress.Config{Devices: []device.Device{hasty{openHost(t)}}, Duration: untilFound})
	requireFinding(t, r, stress.Corruption, "")
	assert.Positive(t, r.Corruptions)
}

// With no RecordStream, the allocator hands a block out again while another stream still writes it.
func TestPlantedEarlyReuseShowsWithoutBytes(t *testing.T) {
	r := run(t, stress.Config{Devices: twoSims(t), Duration: untilFound, NewGroup: before(func(h *hooks.Hooks) {
		mem := h.Allocator()
		pool, err := mem.NewPool(rand.Text(), alloc.PoolPolicy(alloc.Torch))
		assert.NoError(t, err)
		other, err := mem.NewStream()
		assert.NoError(t, err)
		for _, s := range []*alloc.Stream{other, mem.DefaultStream()} {
			if b, err := pool.Alloc(64, nil); err == nil {
				assert.NoError(t, s.Raw().Fill(b.Ptr(), 1, b.Size()))
				assert.NoError(t, mem.Free(b))
			}
		}
	})})
	requireFinding(t, r, stress.Violation, "memory is reused early: a write of 64 B")
}

// stingy is a device that has one page of each size, and maps it again whenever it is asked
// for a new one. That fools the monitor too, so only the bytes can tell.
type stingy struct {
	*host.Device
	aliaser device.Aliaser
	pages   *sync.Map // from size to address
}

func (d stingy) MapAt(at device.Ptr, size device.Size) error {
	fresh, err := d.Map(size)
	if err != nil {
		return err
	}
	first, _ := d.pages.LoadOrStore(size, fresh)
	return d.aliaser.Alias(at, first.(device.Ptr))
}

func TestPlantedPageInUseTwiceShowsInTheBytes(t *testing.T) {
	dev := openHost(t)
	aliaser, ok := any(dev).(device.Aliaser)
	if !ok {
		t.Skip("needs Linux")
	}
	r := run(t, stress.Config{Devices: []device.Device{stingy{dev, aliaser, new(sync.Map)}}, Duration: untilFound})
	requireFinding(t, r, stress.Corruption, "")
}

// A second mapping is made of a live block's page, and another stream writes other bytes through it.
func TestPlantedPageInUseTwiceShowsWithoutBytes(t *testing.T) {
	r := run(t, stress.Config{Devices: twoSims(t), Duration: untilFound, NewGroup: before(func(h *hooks.Hooks) {
		mem := h.Allocator()
		pool, err := mem.NewPool(rand.Text())
		assert.NoError(t, err)
		other, err := mem.NewStream()
		assert.NoError(t, err)
		b, err := pool.Alloc(64, nil)
		if err != nil {
			return
		}
		seg, err := mem.SegmentOf(b)
		assert.NoError(t, err)
		aliaser := mem.Device().(device.Aliaser)
		at, err := aliaser.Reserve(seg.Size)
		assert.NoError(t, err)
		assert.NoError(t, aliaser.Alias(at, seg.Addr))
		assert.NoError(t, other.Raw().Fill(at.Add(seg.Size-8), 1, 8))
		assert.NoError(t, mem.DefaultStream().Fill(b, 2))
	})})
	requireFinding(t, r, stress.Violation, "a page is in use through two mappings")
}

// forgetful tells the hooks that it has deregistered the segment at addr, and has not.
type forgetful struct {
	comm.Engine
	addr device.Ptr
}

func (e forgetful) Register(seg alloc.Segment) (hooks.Handle, error) {
	h, err := e.Engine.Register(seg)
	if seg.Addr == e.addr {
		h = skipped
	}
	return h, err
}

func (e forgetful) Deregister(h hooks.Handle) error {
	if h == skipped {
		return nil
	}
	return e.Engine.Deregister(h)
}

func TestPlantedMissedDeregistration(t *testing.T) {
	for name, c := range map[string]struct {
		release bool // whether the segment is released while the group lives
		kind    stress.Kind
		text    string
	}{
		"before an unmap": {true, stress.Violation, `is unmapped while "local rank 0 of 2`},
		"at the end":      {false, stress.LeakedRegistration, "rule 4"},
	} {
		t.Run(name, func(t *testing.T) {
			plant := func(ctx context.Context, ranks []*hooks.Hooks, options ...comm.Option) (comm.Ranks, error) {
				mem := ranks[0].Allocator()
				pool, err := mem.NewPool(rand.Text(), alloc.PoolPolicy(alloc.Torch))
				assert.NoError(t, err)
				b, err := pool.Alloc(64, nil)
				if err != nil { // The harness has filled the device, so the next group gets the fault.
					return local.New(ctx, ranks, options...)
				}
				seg, err := mem.SegmentOf(b)
				assert.NoError(t, err)
				group, err := between(func(e comm.Engine, _ *hooks.Hooks) comm.Engine { return forgetful{e, seg.Addr} })(ctx, ranks, options...)
				if c.release {
					assert.NoError(t, errors.Join(mem.Free(b), pool.EmptyCache()))
				}
				return group, err
			}
			r := run(t, stress.Config{Devices: twoSims(t), Duration: untilFound, NewGroup: plant})
			requireFinding(t, r, c.kind, c.text)
			assert.Positive(t, r.Violations+r.LeakedRegistrations)
		})
	}
}

// unseeded is given only the segments that are mapped after it was made.
type unseeded struct {
	comm.Engine
	newest snapshot.SegmentID
}

const skipped = ^hooks.Handle(0)

func (e unseeded) Register(seg alloc.Segment) (hooks.Handle, error) {
	if seg.ID <= e.newest {
		return skipped, nil
	}
	return e.Engine.Register(seg)
}

func (e unseeded) Deregister(h hooks.Handle) error {
	if h == skipped {
		return nil
	}
	return e.Engine.Deregister(h)
}

func TestPlantedMissedSeed(t *testing.T) {
	r := run(t, stress.Config{Devices: twoSims(t), Duration: untilFound, NewGroup: between(func(e comm.Engine, h *hooks.Hooks) comm.Engine {
		missing := unseeded{Engine: e}
		for _, seg := range h.Snapshot().Segments {
			missing.newest = max(missing.newest, seg.ID)
		}
		return missing
	})})
	// It shows on attaching, or in a collective if no block lived through that.
	requireFinding(t, r, stress.Violation, "has not registered")
}

func TestPlantedLeakedSegment(t *testing.T) {
	var once sync.Once
	r := run(t, stress.Config{Devices: twoSims(t), Duration: brief, NewGroup: before(func(h *hooks.Hooks) {
		once.Do(func() {
			_, err := h.Allocator().Device().(device.Pinner).MapHost(2 * device.MiB)
			assert.NoError(t, err)
		})
	})})
	requireFinding(t, r, stress.LeakedSegment, "is still mapped")
	assert.EqualValues(t, 1, r.LeakedSegments)
	assert.Zero(t, r.Violations)
}

// stuck never returns from a deregistration.
type stuck struct {
	card
	until <-chan struct{}
}

func (s stuck) Deregister(hooks.Handle) error {
	<-s.until
	return nil
}

func TestPlantedHang(t *testing.T) {
	r := run(t, stress.Config{
		Devices: twoSims(t), Duration: untilFound, Timeout: 500 * time.Millisecond,
		NewTarget: func(int) (hooks.Target, error) { return stuck{card{}, t.Context().Done()}, nil },
	})
	requireFinding(t, r, stress.Violation, "hang: no progress for 500ms: the run, in target_order")
	assert.Contains(t, r.Stacks, "stuck.Deregister")
}

func TestPlantedPanic(t *testing.T) {
	r := run(t, stress.Config{Devices: twoSims(t), Duration: untilFound, NewGroup: before(func(*hooks.Hooks) { panic("planted") })})
	requireFinding(t, r, stress.Violation, "the group driver has panicked: planted")
	assert.Contains(t, r.Stacks, "TestPlantedPanic")
}

// mute moves nothing.
type mute struct{ comm.Engine }

func (mute) Launch(context.Context, comm.Launch) error { return nil }

func TestPlantedWrongCollective(t *testing.T) {
	r := run(t, stress.Config{Devices: []device.Device{openHost(t)}, Duration: untilFound, NewGroup: between(func(e comm.Engine, _ *hooks.Hooks) comm.Engine { return mute{e} })})
	requireFinding(t, r, stress.Corruption, "the group driver: byte 0")
}

// severed fails every collective.
type severed struct{ comm.Engine }

func (severed) Launch(context.Context, comm.Launch) error { return errors.New("the link is down") }

func TestDumpsAreKeptOnlyIfAFindingNamesOne(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	one := []device.Device{openSim(t)}
	require.Error(t, run(t, stress.Config{Devices: one, NewTarget: func(int) (hooks.Target, error) { return nil, nil }}).Err())
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)

	r := run(t, stress.Config{Devices: one, Duration: untilFound, NewGroup: between(func(e comm.Engine, _ *hooks.Hooks) comm.Engine { return severed{e} })})
	requireFinding(t, r, stress.Violation, "the link is down")
	path := regexp.MustCompile(regexp.QuoteMeta(dir) + `\S+\.json`).FindString(r.String())
	assert.FileExists(t, path, "%v", r)
}

package alloc_test

import (
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
)

func (r *rig) namedPool(name string, options ...alloc.PoolOption) *alloc.Pool {
	r.t.Helper()
	p, err := r.NewPool(name, options...)
	require.NoError(r.t, err)
	return p
}

func (r *rig) allocFrom(p *alloc.Pool, size device.Size) alloc.Block {
	r.t.Helper()
	b, err := p.Alloc(size, nil)
	require.NoError(r.t, err)
	require.NoError(r.t, audit(r.Allocator))
	return b
}

func (r *rig) oomFrom(p *alloc.Pool, size device.Size) (oom *alloc.OOMError) {
	r.t.Helper()
	require.ErrorAs(r.t, errOf(p.Alloc(size, nil)), &oom)
	require.NoError(r.t, audit(r.Allocator))
	return oom
}

func (r *rig) cannotAlloc(p *alloc.Pool, size device.Size) {
	r.t.Helper()
	require.ErrorIs(r.t, r.oomFrom(p, size), alloc.ErrOutOfMemory)
}

func TestNewPool(t *testing.T) {
	r := newRig(t, torch)
	kv, weights := r.namedPool("kv", nil), r.namedPool("weights", alloc.PoolPolicy(alloc.Tight), alloc.Lockstep())
	for want, err := range map[string]error{
		"needs a name":            errOf(r.NewPool("")),
		`"kv": the name is taken`: errOf(r.NewPool("kv")),
		`"default": the name`:     errOf(r.NewPool(alloc.DefaultPoolName)),
		`"pinned-host": the name`: errOf(r.NewPool(alloc.HostPoolName)),
		"unknown policy":          errOf(r.NewPool("x", alloc.PoolPolicy(9))),
		"limit -1":                errOf(r.NewPool("x", alloc.PoolLimit(-1))),
		"limit -2":                kv.SetLimit(-2),
		"cannot be lent":          errOf(r.NewPool("x", alloc.Lent(), alloc.Lockstep())),
		"by invitation":           errOf(r.NewPool("x", alloc.Lent(), alloc.ByInvitation())),
	} {
		assert.ErrorIs(t, err, alloc.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	assert.True(t, slices.Equal([]*alloc.Pool{r.DefaultPool(), kv, weights}, r.Pools()))
	assert.Equal(t, []any{"kv", false}, []any{kv.Name(), kv.IsLockstep()})
	assert.Equal(t, []any{"weights", true}, []any{weights.Name(), weights.IsLockstep()})
	pools := r.Snapshot().Devices[0].Pools
	assert.Equal(t, []string{"torch", "tight"}, []string{pools[1].Policy, pools[2].Policy})
	assert.ErrorIs(t, errOf(kv.Alloc(1, newRig(t).DefaultStream())), alloc.ErrForeign)
}

func TestAPoolHasItsOwnLimitAndCountsTowardsTheAllocators(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, alloc.WithLimit(100*MiB))
		p := r.namedPool("p", alloc.PoolLimit(40*MiB))
		r.free(r.allocFrom(p, 20*MiB))
		r.allocFrom(p, 40*MiB)
		r.alloc(40 * MiB)
		oom := r.oomFrom(p, 20*MiB)
		assert.EqualError(t, oom, `out of memory on sim:0: cannot allocate 20 MiB in pool "p" under the pool's limit of 40 MiB: `+
			"really full; 40 MiB live, 0 B cached; the device has 511.92 GiB free of 512 GiB")

		require.NoError(t, p.SetLimit(0))
		r.allocFrom(p, 20*MiB)
		oom = r.oomFrom(p, 20*MiB)
		assert.False(t, oom.PoolLimit)
		assert.Equal(t, 100*MiB, oom.Limit)
		assert.Equal(t, []int64{2, 0, 2}, []int64{p.Stats().OOMs, r.DefaultPool().Stats().OOMs, r.Stats().OOMs})
	})
}

func TestAPoolAtItsOwnLimitLeavesOtherCachesAlone(t *testing.T) {
	r := newRig(t, torch)
	p := r.namedPool("p", alloc.PoolLimit(40*MiB))
	r.free(r.alloc(30 * MiB))
	r.allocFrom(p, 30*MiB)
	r.cannotAlloc(p, 30*MiB)
	assert.Equal(t, 30*MiB, r.DefaultPool().Stats().ReservedBytes.All.Current)
}

func TestWhoEmptiesANamedPool(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		p := r.namedPool("p")
		r.free(r.allocFrom(p, 30*MiB))
		require.NoError(t, r.EmptyCache())
		assert.Equal(t, r.Policy() == alloc.Torch, r.reserved() > 0)
		require.NoError(t, p.EmptyCache())
		assert.Zero(t, r.reserved())
	})
}

func TestALentPoolServesOnlyTheDefaultPoolOnTheSameStream(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy, alloc.WithLimit(60*MiB))
		lent := r.namedPool("lent", alloc.Lent(), alloc.PoolPolicy(alloc.Torch))
		r.free(r.allocFrom(lent, 40*MiB))
		r.alloc(20 * MiB)
		assert.Zero(t, lent.Stats().Allocation.All.Current, "not while the default pool can grow")
		r.cannotAlloc(r.namedPool("other"), 20*MiB)
		assert.ErrorIs(t, errOf(r.Alloc(20*MiB, r.stream())), alloc.ErrOutOfMemory)

		b := r.alloc(20 * MiB)
		seg, err := r.SegmentOf(b)
		require.NoError(t, err)
		assert.Equal(t, "lent", seg.Pool)
		assert.Equal(t, 20*MiB, lent.Stats().AllocatedBytes.All.Current)

		require.NoError(t, lent.Close())
		r.cannotAlloc(r.DefaultPool(), 20*MiB)
		r.free(b)
		r.alloc(40 * MiB)
	})
}

func TestNoSplitGivesEachBlockASegment(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		p := r.namedPool("p", alloc.NoSplit())
		r.free(r.allocFrom(p, 64*MiB))
		for _, size := range []device.Size{1, 1, MiB, 3 * MiB, 3 * MiB, 30 * MiB} {
			r.allocFrom(p, size)
		}
		for _, seg := range r.Snapshot().Segments {
			assert.Len(t, seg.Blocks, 1)
		}
	})
}

func TestClosingAPool(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRig(t, policy)
		p := r.namedPool("p")
		b := r.allocFrom(p, KiB)
		r.free(r.allocFrom(p, 30*MiB))
		require.NoError(t, p.Close())
		assert.Equal(t, 2*MiB, r.reserved())
		assert.ErrorIs(t, errOf(p.Alloc(KiB, nil)), alloc.ErrClosed)
		assert.ErrorIs(t, errOf(p.Alloc(KiB, r.stream())), alloc.ErrClosed)
		assert.ErrorIs(t, errOf(p.Alloc(0, nil)), alloc.ErrClosed)
		assert.ErrorContains(t, errOf(r.NewPool("p")), "taken")
		require.NoError(t, r.DefaultStream().Fill(b, 1))

		r.free(b)
		require.NoError(t, r.EmptyCache())
		assert.Zero(t, r.reserved())
		assert.Len(t, r.Pools(), 1)
		assert.NoError(t, p.Close())
		assert.Equal(t, alloc.Stat[int64]{Peak: 2, Allocated: 2, Freed: 2}, p.Stats().Allocation.All)
		assert.Equal(t, p.Stats().Allocation, r.Stats().Allocation)
		assert.Zero(t, r.namedPool("p").Stats())

		for _, standing := range []*alloc.Pool{r.DefaultPool(), r.HostPool()} {
			require.NoError(t, standing.Close())
			r.allocFrom(standing, KiB)
		}
	})
}

func TestPoolsComeAndGoWhileOthersAllocateInThem(t *testing.T) {
	r := newRig(t)
	streams := []*alloc.Stream{nil, r.stream(), r.stream()}
	for range 30 {
		p := r.namedPool("p")
		var started, workers sync.WaitGroup
		started.Add(len(streams))
		for _, s := range streams {
			workers.Go(func() {
				started.Done()
				for range 50 {
					b, err := p.Alloc(3*MiB, s)
					if err != nil {
						assert.ErrorIs(t, err, alloc.ErrClosed)
					}
					assert.NoError(t, r.Free(b))
				}
			})
		}
		started.Wait()
		require.NoError(t, p.Close())
		workers.Wait()
		require.NoError(t, p.Close())
		require.NoError(t, audit(r.Allocator))
		require.Zero(t, r.reserved())
	}
}

// The statistics are read only now and then, since reading them settles the peaks.
func TestPoolPeaksAgainstAModel(t *testing.T) {
	type held struct {
		alloc.Block
		pool int
	}
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 3))
		r := newRig(t, torch)
		pools := []*alloc.Pool{r.DefaultPool(), r.namedPool("a"), r.namedPool("b", alloc.PoolPolicy(alloc.Lean))}
		streams := []*alloc.Stream{nil, r.stream(), r.stream()}
		var model [4]alloc.BySize[device.Size] // the last is of all pools
		book := func(b held, sign device.Size) {
			for _, m := range []*alloc.BySize[device.Size]{&model[b.pool], &model[3]} {
				kind := &m.Small
				if b.Size() > MiB {
					kind = &m.Large
				}
				for _, s := range []*alloc.Stat[device.Size]{kind, &m.All} {
					by := sign * b.Size()
					*s = alloc.Stat[device.Size]{Current: s.Current + by, Peak: max(s.Peak, s.Current+by), Allocated: s.Allocated + max(by, 0), Freed: s.Freed + max(-by, 0)}
				}
			}
		}
		var live []held
		for step := 1; step <= 1500; step++ {
			if i := random.IntN(30); i < len(live) {
				require.NoError(t, r.Free(live[i].Block))
				book(live[i], -1)
				live = slices.Delete(live, i, i+1)
			} else {
				i = random.IntN(len(pools))
				b, err := pools[i].Alloc(1+device.Size(random.Int64N(int64(3*MiB))), streams[random.IntN(len(streams))])
				require.NoError(t, err)
				live = append(live, held{b, i})
				book(held{b, i}, 1)
			}
			if step%50 != 0 {
				continue
			}
			for i, stats := range []alloc.Stats{pools[0].Stats(), pools[1].Stats(), pools[2].Stats(), r.Stats()} {
				require.Equal(t, model[i], stats.RequestedBytes, "seed %d, step %d, pool %d", seed, step, i)
			}
			require.NoError(t, audit(r.Allocator))
			switch random.IntN(4) {
			case 0:
				r.ResetPeakStats()
				for i := range model {
					m := &model[i]
					m.All.Peak, m.Small.Peak, m.Large.Peak = m.All.Current, m.Small.Current, m.Large.Current
				}
			case 1:
				require.NoError(t, streams[2].Close())
				streams[2] = r.stream()
			}
		}
	}
}

func TestAPoolIsNotHeldUpByAnothersSegment(t *testing.T) {
	dev, err := sim.Open(sim.Config{})
	require.NoError(t, err)
	a, err := alloc.New(dev)
	require.NoError(t, err)
	p, err := a.NewPool("p")
	require.NoError(t, err)
	b, err := a.Alloc(1, nil)
	require.NoError(t, err)
	require.NoError(t, a.Free(b))
	dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpUnmap {
			return assert.AnError
		}
		return nil
	})
	require.ErrorIs(t, a.EmptyCache(), assert.AnError)
	assert.NoError(t, p.EmptyCache())
	assert.NoError(t, p.Close())
	dev.Intercept(nil)
	assert.NoError(t, a.Close())
}

func TestARequestGetsPastItsPoolsLimitAndThenTheDevices(t *testing.T) {
	eachPolicy(t, func(t *testing.T, policy alloc.Option) {
		r := newRigOf(t, 200*MiB, policy)
		p := r.mustPool("p", alloc.PoolLimit(100*MiB))
		r.free(r.mustAllocIn(p, 40*MiB, nil), r.alloc(160*MiB))
		assert.NoError(t, errOf(p.Alloc(80*MiB, nil)))
	})
}

func TestAPoolThatClosesDuringAMapKeepsNeitherMemoryNorItsName(t *testing.T) {
	r := newRig(t)
	p := r.mustPool("p")
	reached, release := r.stallAt(sim.OpMap)
	allocated := inBackground(func() error { return errOf(p.Alloc(whole, nil)) })
	<-reached
	require.NoError(t, p.Close())
	release()
	require.ErrorIs(t, <-allocated, alloc.ErrClosed)
	assert.Zero(t, r.reserved())
	assert.NoError(t, errOf(r.NewPool("p")))
}

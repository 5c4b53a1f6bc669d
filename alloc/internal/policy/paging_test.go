package policy

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

func TestWhichPoolsMayHavePages(t *testing.T) {
	for _, c := range []struct {
		policy settings.Policy
		pool   PoolConfig
		want   bool
	}{
		{settings.Lean, PoolConfig{Pages: true}, true},
		{settings.Tight, PoolConfig{Pages: true}, true},
		{settings.TorchPolicy, PoolConfig{Pages: true}, false},
		{settings.Lean, PoolConfig{}, false},
		{settings.Lean, PoolConfig{Pages: true, Lockstep: true}, false},
		{settings.Lean, PoolConfig{Pages: true, NoSplit: true}, false},
	} {
		c.pool.Granularity = 2 * MiB
		assert.Equal(t, c.want, New(c.policy, c.pool).Traits().Paging.Enabled(), "%v in %+v", c.policy, c.pool)
	}
}

func TestPageSizes(t *testing.T) {
	const plenty = 1 << 30
	lean, tight := leanParams.paging, tightParams.paging
	for _, c := range []struct {
		name                 string
		paging               Paging
		streams, holes       int
		peak, headroom, want device.Size // These are in MiB.
	}{
		{"a common page", lean, 1, 2, 2000, plenty, 64},
		{"a large program has larger pages", lean, 1, 2, 50_000, plenty, 1024},
		{"a small program has smaller ones", lean, 1, 2, 100, plenty, 4},
		{"holes make them smaller", lean, 1, 30, 12_000, plenty, 32},
		{"but only so far", lean, 1, 300, 12_000, plenty, 16},
		{"unless there are many streams", lean, 9, 30, 12_000, plenty, 4},
		{"tight has smaller pages", tight, 1, 30, 12_000, plenty, 8},
		{"and so has lean once a limit is in reach", lean, 1, 30, 12_000, 11_000, 8},
		{"at the limit they are the smallest", lean, 1, 30, 12_000, 100, 2},
		{"unless that would make too many", lean, 1, 30, 70_000, 100, 16},
	} {
		u := Usage{Peak: c.peak * MiB, Headroom: c.headroom * MiB}
		assert.Equal(t, c.want*MiB, c.paging.PageSize(u, 2*MiB, Ranges{Count: c.streams, MostHoles: c.holes}), c.name)
	}
}

func TestOnlyASettledPoolEndsBlocksOnSmallPages(t *testing.T) {
	u := Usage{Peak: device.GiB}
	assert.Equal(t, sizes.Unlimited, leanParams.paging.LastPage(u, Ranges{Turnover: device.GiB}))
	assert.Equal(t, 16*MiB, leanParams.paging.LastPage(u, Ranges{Turnover: 2 * device.GiB}))
}

func TestOnlyChurnEarnsAnAllowanceForPages(t *testing.T) {
	u := Usage{Peak: 1000 * MiB, Reserved: 1000 * MiB, Headroom: device.TiB, Room: device.TiB}
	for allocationsBetween, want := range map[int64]device.Size{100: 0, 10: 50 * MiB} {
		b := Budget{Leeway: 0.1}
		for range 1000 {
			b.Remapped(allocationsBetween)
		}
		assert.Equal(t, want, leanParams.paging.Growth(b, u))
		assert.Zero(t, tightParams.paging.Growth(b, u))
	}
}

func TestOnlyRemapsAtFewAddressesEarnPages(t *testing.T) {
	for addresses, want := range map[device.Ptr]int{1: 10, fewAddresses: 10 * fewAddresses, fewAddresses + 1: 0} {
		var remaps Remaps
		earned := 0
		for range 10 * toleratedRemaps {
			for addr := range addresses {
				if remaps.Add(addr) {
					earned++
				}
			}
		}
		assert.Equal(t, want, earned, "%d addresses", addresses)
	}
}

func TestGrantedPagesStayWithinTheLeeway(t *testing.T) {
	b := Budget{Leeway: 0.1}
	u := Usage{Peak: 1000 * MiB, Reserved: 1060 * MiB, Headroom: 10_000 * MiB, Room: 10_000 * MiB}
	b.GrantPage(u, 16*MiB)
	assert.Equal(t, 16*MiB, leanParams.paging.Growth(b, u))
	b.GrantPage(u, 64*MiB)
	assert.Equal(t, 40*MiB, leanParams.paging.Growth(b, u))
	assert.Negative(t, tightParams.paging.Growth(b, u))

	u.Peak, u.Reserved = 5000*MiB, 5000*MiB
	assert.Equal(t, 100*MiB, leanParams.paging.Growth(b, u), "a higher peak grants no more")
}

func TestIdleSmallSegmentsOutlastANewPageWhileTheyAreFew(t *testing.T) {
	const plenty = 10_000
	lean, tight := leanParams.paging, tightParams.paging
	for _, c := range []struct {
		name           string
		paging         Paging
		leeway         float64
		idle, headroom device.Size // These are in MiB, and the peak is 1000.
		kept           bool
	}{
		{"lean keeps a third of the leeway", lean, 0.1, 32, plenty, true},
		{"and no more", lean, 0.1, 34, plenty, false},
		{"near a limit it keeps less", lean, 0.1, 32, 200, false},
		{"with no leeway it keeps a hundredth of the peak", lean, 0, 8, plenty, true},
		{"and no more than that", lean, 0, 10, plenty, false},
		{"tight keeps as much", tight, 0.1, 8, plenty, true},
		{"whatever the leeway", tight, 0.1, 10, plenty, false},
	} {
		m := missOf(16 * MiB)
		m.Usage = Usage{Peak: 1000 * MiB, Reserved: 1000 * MiB, Headroom: c.headroom * MiB, Attainable: device.TiB}
		m.Budget = Budget{Leeway: c.leeway}
		for id := range uint64(c.idle / 2) {
			m.Surplus.Add(small(id))
		}
		assert.Equal(t, c.kept, len(c.paging.BeforeNewPage(m, 16*MiB).Release) == 0, c.name)
	}
}

func TestTheSignsOfFragmentation(t *testing.T) {
	m := Miss{Usage: Usage{Peak: 10_000 * MiB}, Fragments: 200 * MiB}
	assert.False(t, showsFragmentation(m, Plan{Release: []Idle{small(1)}}))
	assert.True(t, showsFragmentation(m, Plan{Release: []Idle{large(1, 20)}}))
	m.Fragments++
	assert.True(t, showsFragmentation(m, Plan{}))
}

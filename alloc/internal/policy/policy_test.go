package policy

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/settings"
)

var (
	plainPool    = PoolConfig{Default: true, Granularity: 2 * MiB}
	noSplitPool  = PoolConfig{NoSplit: true, Granularity: 2 * MiB}
	lockstepPool = PoolConfig{Lockstep: true, Granularity: 2 * MiB}

	leanPolicy     = New(settings.Lean, plainPool)
	tightPolicy    = New(settings.Tight, plainPool)
	noSplitPolicy  = New(settings.Lean, noSplitPool)
	lockstepPolicy = New(settings.Lean, lockstepPool)
	torchPolicy    = New(settings.TorchPolicy, plainPool)
	torchOnHost    = New(settings.TorchPolicy, PoolConfig{HostMemory: true, Granularity: 2 * MiB})
	torchLockstep  = New(settings.TorchPolicy, lockstepPool)
)

// Each miss is in heap 0 of pool 0, which is the default pool. Nothing may name the segment heldUp.
const heldUp = 99

func large(id uint64, mebibytes device.Size) Idle {
	return Idle{ID: id, Size: mebibytes * MiB, SizePool: sizes.Large}
}

func small(id uint64) Idle { return Idle{ID: id, Size: 2 * MiB, SizePool: sizes.Small} }

func (s Idle) inOtherHeap(pool uint64) Idle {
	s.PoolID = pool
	s.HeapID = 1
	return s
}

func cacheOf(segments ...Idle) *IdleSet {
	c := new(IdleSet)
	for _, s := range segments {
		c.Add(s)
	}
	return c
}

func missOf(size device.Size, surplus ...Idle) Miss {
	return Miss{
		Request: Request{Size: size, SizePool: sizes.PoolOf(size)}, Tuning: new(settings.Torch),
		Surplus: cacheOf(surplus...), Retained: cacheOf(), Usable: func(s Idle) bool { return s.ID != heldUp },
	}
}

// outline is a plan that names its segments by their IDs.
type outline struct {
	ids                  []uint64
	takeOver, overBudget bool
	shortfall            device.Size
}

func outlineOf(p Plan) outline {
	o := outline{takeOver: p.TakeOver != nil, overBudget: p.OverBudget, shortfall: p.Shortfall}
	for _, s := range p.Segments() {
		o.ids = append(o.ids, s.ID)
	}
	return o
}

func releases(ids ...uint64) outline { return outline{ids: ids, overBudget: true} }

func takesOver(id uint64) outline {
	return outline{ids: []uint64{id}, takeOver: true, overBudget: true}
}

func TestHowRequestsAreRounded(t *testing.T) {
	type tuning = settings.Torch
	const unlimited = sizes.Unlimited
	var quarters tuning
	for i := range quarters.RoundupDivisions {
		quarters.RoundupDivisions[i] = 4
	}
	maxSplit := tuning{MaxSplitSize: 100 * MiB}
	for _, c := range []struct {
		name   string
		policy Policy
		tuning tuning
		size   device.Size
		want   Request
	}{
		{"lean aligns", leanPolicy, tuning{}, 1, Request{512, sizes.Small, 512, unlimited}},
		{"lean splits off any rest of a large block", leanPolicy, tuning{}, MiB + 1, Request{MiB + 512, sizes.Large, 512, unlimited}},
		{"lean ignores PyTorch's settings", leanPolicy, quarters, 65 * MiB, Request{65 * MiB, sizes.Large, 512, unlimited}},
		{"lean may be told not to split", noSplitPolicy, tuning{}, 512, Request{512, sizes.Small, unlimited, unlimited}},
		{"so may torch", New(settings.TorchPolicy, noSplitPool), tuning{}, 512, Request{512, sizes.Small, unlimited, unlimited}},
		{"torch splits off any rest of a small block", torchPolicy, tuning{}, MiB, Request{MiB, sizes.Small, 512, unlimited}},
		{"torch splits off only large rests of a large block", torchPolicy, tuning{}, 2 * MiB, Request{2 * MiB, sizes.Large, MiB + 512, unlimited}},
		{"divisions round up to a quarter of a doubling", torchPolicy, quarters, 65 * MiB, Request{80 * MiB, sizes.Large, MiB + 512, unlimited}},
		{"divisions leave a power of two alone", torchPolicy, quarters, 4096, Request{4096, sizes.Small, 512, unlimited}},
		{"an ordinary block keeps out of oversize ones", torchPolicy, maxSplit, 99 * MiB, Request{99 * MiB, sizes.Large, MiB + 512, 100*MiB - 1}},
		{"an oversize block wastes less than 20 MiB", torchPolicy, maxSplit, 100 * MiB, Request{100 * MiB, sizes.Large, unlimited, 120*MiB - 1}},
		{
			"that waste can be set", torchPolicy, tuning{MaxSplitSize: 100 * MiB, MaxNonSplitRounding: 50 * MiB}, 100 * MiB,
			Request{100 * MiB, sizes.Large, unlimited, 150*MiB - 1},
		},
		{"pinned memory comes in powers of two", torchOnHost, tuning{}, 4097, Request{8192, sizes.Small, 512, unlimited}},
		{"a power of two is pinned as it is", torchOnHost, tuning{}, 4096, Request{4096, sizes.Small, 512, unlimited}},
		{"above a threshold pinned memory is only aligned", torchOnHost, tuning{PinnedMaxRound: 4096}, 4097, Request{4608, sizes.Small, 512, unlimited}},
		{"so is pinned memory that is not cached", torchOnHost, tuning{PinnedMaxCached: 4096}, 4097, Request{4608, sizes.Small, 512, unlimited}},
	} {
		assert.Equal(t, c.want, c.policy.Request(c.size, &c.tuning), c.name)
	}
}

// The heap's shared segments are 40 MiB. Of the 100 MiB that are reserved, 30 MiB are surplus.
func TestTheSizeOfANewSegment(t *testing.T) {
	const plenty = 1000
	for _, c := range []struct {
		name                          string
		policy                        Policy
		size, attainable, want, least device.Size // These are in MiB.
	}{
		{"small blocks get one unit", leanPolicy, 1, plenty, 2, 2},
		{"lean maps as many whole blocks as fit in a shared segment", leanPolicy, 11, plenty, 34, 12},
		{"a larger block gets a segment of its own", leanPolicy, 41, plenty, 42, 42},
		{"the surplus can make room for a shared segment", leanPolicy, 11, 70 + 34, 34, 12},
		{"without room lean maps one block", leanPolicy, 11, 70 + 33, 12, 12},
		{"a pool that never splits maps one block", noSplitPolicy, 11, plenty, 12, 12},
		{"in lockstep only the request counts", lockstepPolicy, 3, 0, 16, 16},
		{"a coarser device gets its granularity", New(settings.Lean, PoolConfig{Granularity: 8 * MiB}), 1, plenty, 8, 8},
		{"torch gives small blocks one unit", torchPolicy, 1, plenty, 2, 2},
		{"torch shares 20 MiB below 10 MiB", torchPolicy, 9, plenty, 20, 20},
		{"torch shares nothing from 10 MiB on", torchPolicy, 10, plenty, 10, 10},
		{"torch rounds to a unit", torchPolicy, 11, plenty, 12, 12},
	} {
		m := missOf(c.size*MiB, large(1, 30))
		m.SharedSize = 40 * MiB
		m.Usage = Usage{Reserved: 100 * MiB, Attainable: c.attainable * MiB}
		preferred, least := c.policy.SegmentSize(m)
		assert.Equal(t, c.want*MiB, preferred, c.name)
		assert.Equal(t, c.least*MiB, least, c.name)
	}
}

func TestTorchMapsTheReserveOnlyAsTheFirstPinnedSegment(t *testing.T) {
	for _, c := range []struct {
		policy Policy
		first  bool
		want   device.Size
	}{{torchOnHost, true, 64 * MiB}, {torchOnHost, false, 32 * MiB}, {torchPolicy, true, 32 * MiB}} {
		m := missOf(2 * MiB)
		m.Tuning = &settings.Torch{PinnedReserve: 63 * MiB, LargeSegmentSize: 32 * MiB}
		m.EmptyHeap = c.first
		preferred, least := c.policy.SegmentSize(m)
		assert.Equal(t, c.want, preferred)
		assert.Equal(t, 32*MiB, least)
	}
}

// The budget is 1000 MiB, and a segment of up to 60 MiB is uncharged for the block.
func TestWhatLeanReclaimsBeforeItGrows(t *testing.T) {
	withheld := large(1, 50).inOtherHeap(0)
	withheld.Withheld = true
	for _, c := range []struct {
		name         string
		size, excess device.Size // These are in MiB.
		idle         []Idle
		want         outline
	}{
		{"nothing within the budget", 50, 0, []Idle{large(1, 50).inOtherHeap(0)}, outline{}},
		{"the smallest segment that covers the excess", 50, 20, []Idle{large(1, 40), large(2, 20), large(3, 18)}, releases(2)},
		{"the largest ones if none covers it", 50, 50, []Idle{large(1, 10), large(2, 30), large(3, 20)}, releases(2, 3)},
		{"a large segment before a small one", 50, 2, []Idle{small(1), large(2, 40)}, releases(2)},
		{"small segments at last", 50, 12, []Idle{small(1), small(2), large(3, 10)}, releases(3, 2)},
		{"all that is usable", 50, 50, []Idle{large(1, 20), large(heldUp, 200)}, outline{ids: []uint64{1}, overBudget: true, shortfall: 30 * MiB}},
		{"the smallest fit of another heap", 50, 2, []Idle{large(1, 48).inOtherHeap(0), large(2, 60).inOtherHeap(0), large(3, 50).inOtherHeap(0)}, takesOver(3)},
		{"a segment that is just fair", 50, 2, []Idle{large(1, 60).inOtherHeap(0)}, takesOver(1)},
		{"any small segment of another heap", 1, 2, []Idle{large(1, 2).inOtherHeap(0), small(2).inOtherHeap(0)}, takesOver(2)},
		{"no takeover of an unfair segment", 50, 2, []Idle{large(1, 62).inOtherHeap(0)}, releases(1)},
		{"no takeover from another pool", 50, 2, []Idle{large(1, 50).inOtherHeap(1)}, releases(1)},
		{"no takeover from its own heap", 50, 2, []Idle{large(1, 50)}, releases(1)},
		{"no takeover of a withheld segment", 50, 2, []Idle{withheld}, releases(1)},
		{"no takeover of a segment that is held up", 50, 2, []Idle{large(heldUp, 50).inOtherHeap(0), large(1, 4)}, releases(1)},
	} {
		m := missOf(c.size*MiB, c.idle...)
		if m.SizePool == sizes.Large {
			m.Bounds.Uncharged = 60 * MiB
		}
		m.Retained = cacheOf(large(50, 50).inOtherHeap(0))
		m.Usage = Usage{Reserved: (1000 + c.excess - c.size) * MiB, Peak: 1000 * MiB, Attainable: device.TiB}
		assert.Equal(t, c.want, outlineOf(leanPolicy.BeforeGrowth(m, m.Size)), c.name)
		assert.Zero(t, lockstepPolicy.BeforeGrowth(m, m.Size), c.name)
		assert.Zero(t, leanPolicy.AfterRefusal(m), c.name)
	}
}

func TestLeanGrowsIntoTheAllowanceAndTightDoesNot(t *testing.T) {
	m := missOf(2*MiB, large(1, 20))
	m.Usage = Usage{Reserved: 2000 * MiB, Peak: 2000 * MiB, Attainable: device.TiB, Headroom: 500 * device.GiB}
	m.Budget.Leeway = 0.1
	m.Budget.Reclaimed()
	assert.Zero(t, leanPolicy.BeforeGrowth(m, m.Size))
	assert.Equal(t, releases(1), outlineOf(tightPolicy.BeforeGrowth(m, m.Size)))
}

// The threshold is 500 MiB. The default pool's large segments have the ages 90, 60, 40 and 10, whose average is 50.
func TestTorchCollectsGarbageByAge(t *testing.T) {
	for _, c := range []struct {
		name string
		edit func(*Miss)
		want outline
	}{
		{"all that are older than the average go together", func(*Miss) {}, outline{ids: []uint64{1, 2}}},
		{"the average is then taken again", func(m *Miss) { m.Usage.Reserved = 541 * MiB }, outline{ids: []uint64{1, 2, 3}}},
		{"there may be too few", func(m *Miss) { m.Usage.Reserved = 600 * MiB }, outline{ids: []uint64{1, 2, 3, 4}, shortfall: 20 * MiB}},
		{"none go at the threshold", func(m *Miss) { m.Usage.Reserved = 500 * MiB }, outline{}},
		{"none go without a threshold", func(m *Miss) { m.Tuning.GCThreshold = 0 }, outline{}},
		{"none go without a limit", func(m *Miss) { m.Usage.Limit = sizes.Unlimited }, outline{}},
		{"none go during a capture", func(m *Miss) { m.Usage.Capturing = true }, outline{}},
	} {
		m := missOf(50*MiB, small(5), large(6, 20).inOtherHeap(1), large(heldUp, 20))
		for id, age := range map[uint64]uint64{1: 90, 2: 60, 3: 40, 4: 10} {
			s := large(id, 20)
			s.Searches = 100 - age
			m.Retained.Add(s)
		}
		m.Tuning.GCThreshold = 0.5
		m.Usage = Usage{Reserved: 501 * MiB, Limit: 1000 * MiB, Searches: 100}
		c.edit(&m)
		got := outlineOf(torchPolicy.BeforeGrowth(m, m.Size))
		slices.Sort(got.ids)
		assert.Equal(t, c.want, got, c.name)
		assert.Zero(t, torchLockstep.BeforeGrowth(m, m.Size), c.name)
	}
}

func TestTorchReleasesOversizeSegmentsAfterARefusal(t *testing.T) {
	idle := []Idle{large(1, 98), large(2, 100), large(3, 200), large(4, 300), large(5, 900).inOtherHeap(0), large(heldUp, 900)}
	for _, c := range []struct {
		name           string
		size, maxSplit device.Size // These are in MiB.
		want           outline
	}{
		{"the smallest that holds the request", 150, 100, outline{ids: []uint64{3}}},
		{"an oversize one even for an ordinary request", 50, 100, outline{ids: []uint64{2}}},
		{"the largest ones if none holds it", 500, 100, outline{ids: []uint64{3, 4}}},
		{"all of the heap's if they are too few", 700, 100, outline{ids: []uint64{2, 3, 4}, shortfall: 100 * MiB}},
		{"none for a small request", 1, 100, outline{}},
		{"none if no size is oversize", 150, 0, outline{}},
	} {
		m := missOf(c.size*MiB, idle...)
		m.Tuning.MaxSplitSize = c.maxSplit * MiB
		assert.Equal(t, c.want, outlineOf(torchPolicy.AfterRefusal(m)), c.name)
		assert.Zero(t, torchLockstep.AfterRefusal(m), c.name)
	}
}

func TestWhichPoolsGiveUpTheirSegments(t *testing.T) {
	for _, c := range []struct {
		name                       string
		policy                     Policy
		toLowerPeak, underPressure bool
	}{
		{"lean", leanPolicy, true, true},
		{"tight", tightPolicy, true, true},
		{"lean in lockstep", lockstepPolicy, false, false},
		{"torch's default pool", torchPolicy, false, true},
		{"torch's named pool", New(settings.TorchPolicy, PoolConfig{}), false, false},
	} {
		assert.Equal(t, c.toLowerPeak, c.policy.Traits().ReleasesToLowerPeak, c.name)
		assert.Equal(t, c.underPressure, c.policy.Traits().ReleasesUnderPressure, c.name)
	}
}

func TestACacheListsLargeSegmentsFirstAndNewerAmongEquals(t *testing.T) {
	c := cacheOf(large(1, 4), small(9), large(2, 2), large(3, 8), large(4, 4), large(5, 6))
	c.Remove(large(5, 6))
	assert.Equal(t, []Idle{large(3, 8), large(4, 4), large(1, 4), large(2, 2), small(9)}, slices.Collect(c.LargestFirst()))
	assert.Equal(t, 20*MiB, c.Bytes())
	assert.Zero(t, c.Shed(0, nil))
	assert.Equal(t, Plan{OverBudget: true, Shortfall: MiB}, new(IdleSet).Shed(MiB, nil))
}

func TestAHeapKeepsASmallSegmentOnlyIfItCameBackForOne(t *testing.T) {
	const forget = 0
	for _, c := range []struct {
		name  string
		steps []int // A positive step adds the segment with that ID, and a negative one removes it.
		kept  uint64
	}{
		{"its first segments", []int{1, 2}, 0},
		{"it never lost them all", []int{1, 2, -1, 3}, 0},
		{"the first after it came back", []int{1, -1, 2, 3}, 2},
		{"it loses another", []int{1, -1, 2, 3, -3}, 2},
		{"it loses the kept one", []int{1, -1, 2, 3, -2}, 0},
		{"its stream closes", []int{1, -1, 2, forget}, 0},
		{"a new stream has not come back", []int{1, -1, forget, 2}, 0},
		{"a new stream loses what it inherited, and comes back", []int{1, forget, -1, 2}, 2},
	} {
		var s SmallSegments
		for _, step := range c.steps {
			switch {
			case step == forget:
				s.Forget()
			case step > 0:
				s.Add(uint64(step))
			default:
				s.Remove(uint64(-step))
			}
		}
		assert.Equal(t, c.kept, s.Kept(), c.name)
	}
}

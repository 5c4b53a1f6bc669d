package policy

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

const MiB = device.MiB

// The placers here belong to a heap whose peak is 1024 MiB, so this budget gives an allowance of 128 MiB.
var (
	withAllowance = PlacerBudget{AllowanceFraction: 0.125, Headroom: device.TiB}
	noAllowance   = PlacerBudget{Headroom: device.TiB}
)

func newPlacer(p Policy, budget PlacerBudget) *Placer {
	placer := p.Traits().Placer
	placer.SetBudget(budget)
	placer.NextRecord(1024*MiB, 1024*MiB)
	return &placer
}

// goToSite makes the calls that lead to one site, whatever calls came before.
func goToSite(p *Placer) {
	for range 32 {
		p.Freed(sizes.Alignment, AllocRecord{})
	}
}

// life is a block's size, and the bytes that its heap allocated while it lived.
type life struct{ size, length device.Size }

// teach plays the lives of blocks from one site, and returns to that site.
func teach(p *Placer, lives ...life) {
	for _, l := range lives {
		goToSite(p)
		birth := p.NextRecord(l.size, l.size)
		p.Allocated(l.size)
		p.Allocated(l.length)
		p.Freed(l.size, birth)
	}
	goToSite(p)
}

// An uncharged segment is the block, its slop, and a unit of 2 MiB for rounding.
func TestTheBoundsOfABlockFromAnUnknownSite(t *testing.T) {
	for _, c := range []struct {
		name                 string
		policy               Policy
		budget               PlacerBudget
		size, uncharged, pin device.Size // These are in MiB.
	}{
		{"lean has an eighth of slop, and pins eight times the block", leanPolicy, noAllowance, 64, 64 + 8 + 2, 8 * 64},
		{"twice the allowance may be pinned too", leanPolicy, withAllowance, 64, 64 + 8 + 2, 8*64 + 2*128},
		{"tight has a sixteenth of slop, and no allowance", tightPolicy, withAllowance, 64, 64 + 4 + 2, 8 * 64},
		{"a shared segment is never charged", leanPolicy, noAllowance, 2, 16 + 2, 16 + 2},
		{"tight shares smaller segments", tightPolicy, noAllowance, 2, 8 + 2, 8 * 2},
		{"a pool that never splits neither shares nor spends", noSplitPolicy, withAllowance, 8, 8 + 1 + 2, 8 * 8},
		{"a block pins at most a sixteenth of the headroom", leanPolicy, PlacerBudget{AllowanceFraction: 0.125, Headroom: 320 * MiB}, 64, 64 + 8 + 2, 64 + 20},
		{"at a limit lean is as strict as tight", leanPolicy, PlacerBudget{AllowanceFraction: 0.125}, 64, 64 + 4 + 2, 64 + 4 + 2},
	} {
		want := Bounds{Uncharged: c.uncharged * MiB, Largest: c.pin * MiB}
		assert.Equal(t, want, newPlacer(c.policy, c.budget).Bounds(c.size*MiB, 0), c.name)
	}
}

// The request is for 64 MiB, so that 74 MiB is uncharged by itself. A life below five allowances, or 640 MiB, is short.
func TestWhatAPlacerLearnsFromASite(t *testing.T) {
	const brief, long, pin = 100 * MiB, 640 * MiB, 768 * MiB
	for _, c := range []struct {
		name  string
		lives []life
		live  device.Size
		want  Bounds
	}{
		{"the largest block makes its segment uncharged", []life{{256 * MiB, long}, {128 * MiB, long}}, 0, Bounds{(256 + 32 + 2) * MiB, pin, false}},
		{"smaller blocks take nothing away", []life{{32 * MiB, long}}, 0, Bounds{74 * MiB, pin, false}},
		{"the largest block does not lift the bound on pinning", []life{{1000 * MiB, long}}, 0, Bounds{pin, pin, false}},
		{"small blocks teach nothing", []life{{MiB, brief}}, 0, Bounds{74 * MiB, pin, false}},
		{"one long life outweighs later short ones", []life{{64 * MiB, long}, {64 * MiB, brief}}, 0, Bounds{74 * MiB, pin, false}},
		{
			"a short-lived block may pin what its heap will not need meanwhile", []life{{64 * MiB, brief}}, 900 * MiB,
			Bounds{(74 + (1024 + 128) - (900 + 64 + 100/2)) * MiB, pin, true},
		},
		{"a short-lived block gets nothing extra at the peak", []life{{64 * MiB, 200 * MiB}}, 1024 * MiB, Bounds{74 * MiB, pin, true}},
		{"a short-lived block keeps to the bound on pinning", []life{{64 * MiB, long - MiB}}, 0, Bounds{pin, pin, true}},
	} {
		p := newPlacer(leanPolicy, withAllowance)
		teach(p, c.lives...)
		assert.Equal(t, c.want, p.Bounds(64*MiB, c.live), c.name)
	}
}

func TestALessonDoesNotApplyEverywhere(t *testing.T) {
	lesson := life{256 * MiB, 0}
	p := newPlacer(leanPolicy, withAllowance)
	teach(p, lesson)
	p.Allocated(sizes.Alignment)
	assert.Equal(t, Bounds{74 * MiB, 768 * MiB, false}, p.Bounds(64*MiB, 0), "another site")

	p = newPlacer(leanPolicy, noAllowance)
	teach(p, lesson)
	assert.Equal(t, Bounds{290 * MiB, 512 * MiB, false}, p.Bounds(64*MiB, 0), "no life is short without an allowance")

	p = newPlacer(leanPolicy, PlacerBudget{Headroom: 192 * MiB})
	teach(p, lesson)
	assert.Equal(t, Bounds{70 * MiB, (64 + 192/16) * MiB, false}, p.Bounds(64*MiB, 0), "near a limit lean places as tight does")

	p = newPlacer(tightPolicy, withAllowance)
	teach(p, lesson)
	assert.Equal(t, Bounds{70 * MiB, 512 * MiB, false}, p.Bounds(64*MiB, 0), "tight learns nothing")

	p = newPlacer(leanPolicy, withAllowance)
	p.Freed(lesson.size, AllocRecord{})
	assert.Equal(t, Bounds{74 * MiB, 768 * MiB, false}, p.Bounds(64*MiB, 0), "the zero Birth teaches nothing")
}

func TestALifeIsMeasuredAcrossAWrapOfTheClock(t *testing.T) {
	for length, short := range map[device.Size]bool{100 * MiB: true, 700 * MiB: false} {
		p := newPlacer(leanPolicy, withAllowance)
		p.Allocated(1<<(32+scaleShift) - 80*MiB)
		teach(p, life{64 * MiB, length})
		assert.Equal(t, short, p.Bounds(64*MiB, 0).ShortLived, length)
	}
}

func TestTheAllowancePaysForWaste(t *testing.T) {
	for _, c := range []struct {
		name             string
		policy           Policy
		pin, waste, want device.Size // These are in MiB.
	}{
		{"all of it is left", leanPolicy, 768, 0, 74 + 128},
		{"other blocks have spent some", leanPolicy, 768, 100, 74 + 28},
		{"other blocks have overspent", leanPolicy, 768, 200, 74},
		{"the bound on pinning comes first", leanPolicy, 100, 0, 100},
		{"tight has none", tightPolicy, 768, 0, 74},
	} {
		got := newPlacer(c.policy, withAllowance).Affordable(Bounds{Uncharged: 74 * MiB, Largest: c.pin * MiB}, c.waste*MiB)
		assert.Equal(t, c.want*MiB, got, c.name)
	}
}

func TestSharedSegmentsGrowWithThePeakAndDoNotShrink(t *testing.T) {
	for policy, want := range map[Policy]device.Size{leanPolicy: 40 * MiB, tightPolicy: 20 * MiB, noSplitPolicy: 0} {
		p := newPlacer(policy, noAllowance)
		p.NextRecord(2*MiB, 8000*MiB)
		p.NextRecord(2*MiB, 2*MiB)
		assert.Equal(t, want, p.SharedSize())
	}
}

func TestABacklogIsTooLargeOnceItWouldRaiseTheHeapsPeak(t *testing.T) {
	for _, c := range []struct {
		name          string
		budget        PlacerBudget
		live, pending device.Size // These are in MiB, and the request is for 64.
		want          bool
	}{
		{"up to the peak", noAllowance, 900, 60, false},
		{"past the peak", noAllowance, 900, 61, true},
		{"up to the peak and the allowance", withAllowance, 900, 60 + 128, false},
		{"past both", withAllowance, 900, 61 + 128, true},
		{"too few bytes to wait for", noAllowance, 1024, 32, false},
	} {
		assert.Equal(t, c.want, newPlacer(leanPolicy, c.budget).BacklogTooLarge(64*MiB, c.live*MiB, c.pending*MiB), c.name)
	}
}

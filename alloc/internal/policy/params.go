package policy

import "github.com/segalloc/segalloc/device"

// This file has every tuned number of lean and tight. They were chosen together, by replaying the traces
// in bench/traces, for the fewest driver calls at about 97% efficiency in pages, and 90% in whole segments.
// Run bench/memory after changing any.

// params is what differs between lean and tight.
type params struct {
	// hasAllowance says whether memory may be spent to stop calling the driver.
	hasAllowance bool
	// Large blocks that are much smaller than a shared segment are mapped several at a time, which saves driver calls
	// and the rounding of each. A shared segment is sharedSegment bytes, or the heap's peak over sharedDivisor if that
	// is more. So the unused rest of the newest one is a fixed, small part of a large program's memory.
	sharedSegment device.Size
	sharedDivisor device.Size
	// A segment that exceeds a block by size>>slopShift fits it, so that tensors
	// whose shapes vary a little can reuse each other's segments. About half of that slop is wasted.
	slopShift uint8
	paging    Paging
}

var (
	leanParams = params{
		hasAllowance: true, sharedSegment: 16 * device.MiB, sharedDivisor: 200, slopShift: 3,
		paging: Paging{holeDivisor: 10, smallPage: 16 * device.MiB, hasAllowance: true},
	}
	tightParams = params{
		sharedSegment: 8 * device.MiB, sharedDivisor: 400, slopShift: 4,
		paging: Paging{holeDivisor: 32, smallPage: 4 * device.MiB},
	}
)

// These numbers are those of [Paging].
const (
	// A page is commonPage bytes, or the peak over pagesPerPeak if that is more, unless there are too many holes for that.
	// So a program has a few hundred pages at most, which take about as many driver calls as PyTorch's segments do.
	commonPage   = 64 * device.MiB
	pagesPerPeak = 48
	// fewestPages keeps the pages of a small program small.
	fewestPages = 16
	// mostPages bounds the driver calls that it takes to map the peak, however many holes there are.
	mostPages = 4096
	// pagesPerLimit keeps the pages small that are made long before a program reaches its limit, since a small block may pin one till then.
	pagesPerLimit = 256
	// headroomPerHole keeps a page for each hole to a part of the memory that is left above the peak.
	headroomPerHole = 4
	// A pool is taken to have stopped growing once it has allocated grownTurnover times its peak, which takes about a step. Its peak then rises seldom,
	// so it is worth ending a block on a page of lastPage bytes. While the pool grows, that takes too many maps.
	grownTurnover = 2
	lastPage      = 16 * device.MiB
	// keptSmallDivisor gives the part of the peak that idle small segments may take while new pages are made.
	// Lean keeps up to the leeway over smallLeewayDivisor, if that is more.
	keptSmallDivisor   = 100
	smallLeewayDivisor = 3
	// Remapping is churn while more than one in allocationsPerRemap large blocks need it. After toleratedChurn such
	// misses, each raises the allowance for pages, up to the leeway over pageLeewayDivisor.
	allocationsPerRemap = 100
	toleratedChurn      = 64
	pageLeewayDivisor   = 2
	// A new page is granted for an address once it has been remapped toleratedRemaps times, while at most fewAddresses
	// have been remapped at all. Lower tolerance, or more addresses, would spend memory on loops that never settle.
	toleratedRemaps = 12
	fewAddresses    = 8
	// While a pool has only grown, its blocks are mostly weights, which stay. So they can share segments of up to
	// startSegment bytes, or the heap's peak over startDivisor if that is less.
	startSegment = 32 * device.MiB
	startDivisor = 16
	// A heap turns to pages once its whole segments have more free bytes than toleratedFragments, and than the peak over
	// fragmentDivisor. The rounding of a model's weights stays below that, so they lie in segments that any target can register.
	toleratedFragments = 64 * device.MiB
	fragmentDivisor    = 50
)

// These numbers are the budget's.
const (
	// risePerReclaim is the part of the peak that each reclaim adds to the allowance. The default leeway is
	// reached after 50. So a program that reclaims a few times while it starts stays tight, and
	// one that reclaims in every step has its whole allowance after a few steps.
	risePerReclaim = 0.002
	// headroomDivisor bounds the allowance to a part of the memory that is left above the
	// peak. The rest is for fragmentation and for a higher peak, which cannot be foreseen.
	headroomDivisor = 8
	// overrunFactor says when the placers have spent too much: the segments in use have exceeded the peak by so many
	// times the leeway. Rounding and slop alone reach about twice the default leeway on a few traces.
	overrunFactor = 2.5
)

// These numbers are the placer's.
const (
	// A block may be in a segment of pinFactor times its own size, plus pinAllowances times the
	// allowance. That lets a short-lived block use most of the cache, and keeps a block of 20 MiB out of 41 GiB.
	pinFactor     = 8
	pinAllowances = 2
	// pinHeadroomDivisor bounds what a block pins beyond itself to a part of the headroom. So it takes
	// many badly placed blocks, all alive at once, to make a program fail that would otherwise fit.
	pinHeadroomDivisor = 16
	// A heap is near a limit once the headroom is below its peak over nearLimitDivisor. Lean's slop and shared segments
	// have cost up to a seventh of the peak on the traces, so from a fifth on they could make a request fail.
	nearLimitDivisor = 5
	// A block is short-lived if its heap allocates less than shortLifeFactor times the allowance while it lives. With
	// the whole default allowance that is half the peak, which parts a layer's scratch space from saved activations.
	shortLifeFactor = 5
	// survivorDivisor gives the part of the bytes allocated during a block's life that are taken to outlive it.
	// A forward pass keeps about one of every two tensors that it makes.
	survivorDivisor = 2
	// toleratedBacklog is the largest backlog that a heap's own peak does not bound. To save so little is not worth holding the host back.
	toleratedBacklog = 32 * device.MiB
	// awaitedBacklogDivisor gives the part of the peak that may be pending behind work that the heap's stream has waited for. It is about what pages waste.
	awaitedBacklogDivisor = 32
)

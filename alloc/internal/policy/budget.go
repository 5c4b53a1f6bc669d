package policy

import "github.com/segalloc/segalloc/device"

// Budget is what lean and tight remember of a device's misses. From it follows how much they may
// reserve before they reclaim idle segments: the most that the program has needed, or its peak
// plus the allowance if that is more.
//
// The allowance is the memory that lean may spend to stop calling the driver. It starts at zero, so a
// program that never has to reclaim pays nothing. Each reclaim raises it, up to the leeway.
type Budget struct {
	// Leeway is the largest allowance, as a part of the peak.
	Leeway float64

	fraction float64 // This is the allowance so far, as a part of the peak.
	// needed is the most bytes that segments in use have taken, after any miss. Idle segments do
	// not count, so a release that fails does not raise the budget.
	needed     device.Size
	mostPaused device.Size

	pageFraction float64     // This is the allowance for pages that churn has earned, as a part of the peak.
	granted      device.Size // This is the allowance for pages that GrantPage has given. It does not grow with the peak.
	churn        float64     // This counts the misses that have remapped pages, less those that the hits between them excuse.
}

// Reclaimed records that a miss has released or taken over idle segments.
func (b *Budget) Reclaimed() { b.fraction = min(b.fraction+risePerReclaim, b.Leeway) }

// Remapped records a miss that had to unmap one page for another, after so many large blocks were allocated without that. A program
// whose holes repeat soon stops remapping. In one with random lifetimes they never do, so the allowance for pages rises, which leaves fewer to move.
func (b *Budget) Remapped(allocations int64) {
	b.churn = min(max(b.churn-float64(allocations)/allocationsPerRemap, 0)+1, toleratedChurn)
	if b.churn == toleratedChurn {
		b.pageFraction = min(b.pageFraction+risePerReclaim, b.Leeway/pageLeewayDivisor)
	}
}

// GrantPage raises the allowance for pages so that one more page of the given size can be made, if the leeway is enough for that.
func (b *Budget) GrantPage(u Usage, size device.Size) {
	b.granted = max(b.granted, min(u.Reserved+size-u.Peak, partOf(u.Peak, b.Leeway)))
}

// pageAllowance returns how far pages may take the reserved bytes beyond the peak.
func (b *Budget) pageAllowance(u Usage) device.Size {
	return min(max(partOf(u.Peak, b.pageFraction), b.granted), partOf(u.Peak, affordable(u)))
}

// Grew records the bytes in the segments that could not be reclaimed, after a new one has been mapped.
func (b *Budget) Grew(inUse device.Size) { b.needed = max(b.needed, inUse) }

// Paused records the bytes in all paused pools.
func (b *Budget) Paused(bytes device.Size) { b.mostPaused = max(b.mostPaused, bytes) }

// Peak returns the most memory that allocated blocks have taken, given the most bytes
// that were allocated. A paused pool's blocks count as allocated and take no memory, so the most that was paused
// is subtracted. That may subtract too much, and what the segments in use have really needed then bounds the result from below.
func (b *Budget) Peak(allocated device.Size) device.Size {
	return min(allocated, max(allocated-b.mostPaused, b.needed))
}

// allowanceFraction returns the allowance as a part of the peak. It shrinks near a limit, where memory that is spent may be needed later.
func (b *Budget) allowanceFraction(u Usage) float64 { return min(b.fraction, affordable(u)) }

func affordable(u Usage) float64 {
	return float64(u.Headroom/headroomDivisor) / float64(max(u.Peak, 1))
}

// Ceiling returns how much may be reserved before idle segments are reclaimed, with or without the allowance.
func (b *Budget) Ceiling(u Usage, withAllowance bool) device.Size {
	peak := u.Peak
	if withAllowance {
		peak += partOf(peak, b.allowanceFraction(u))
	}
	return min(max(b.needed, peak), u.Attainable)
}

// PlacerBudget is what a heap's placer knows of the budget.
type PlacerBudget struct {
	// AllowanceFraction is what the placer may spend on segments that are larger than their blocks, as a part of its heap's peak.
	AllowanceFraction float64
	// Headroom is as in [Usage].
	Headroom device.Size
	// MayPage says that the heap can turn to pages. Those save more driver calls than the placer can, so it spends nothing.
	MayPage bool
	// Growing says that it can, and that no heap of its pool has.
	Growing bool
}

// ForPlacers returns what placers may spend. They spend the allowance on a guess of how long blocks will live.
// Once the segments in use have far exceeded the peak, those guesses have been wrong, and the placers get nothing.
func (b *Budget) ForPlacers(u Usage) PlacerBudget {
	if b.needed > u.Peak+partOf(u.Peak, overrunFactor*b.Leeway) {
		return PlacerBudget{Headroom: u.Headroom}
	}
	return PlacerBudget{AllowanceFraction: b.allowanceFraction(u), Headroom: u.Headroom}
}

func partOf(size device.Size, part float64) device.Size { return device.Size(float64(size) * part) }

package growth

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
)

const (
	// leastBursts is how many bursts of blocks must be seen where nothing says that they are steps.
	leastBursts = 4
	// Blocks of different sizes with no stack may have nothing in common, so more is asked of them.
	leastMixedSteps = 6
	// Rising peaks are looked for in this many stretches of the trace, and count from this part of the last peak.
	stretches = 6
	partRisen = 10
)

// leakByShape returns the number of bursts in which the blocks were made, and those blocks, if the bursts came
// at even intervals over half the trace or more, up to its end, and raised the least that was live as they did.
// It leaves out the blocks from before those bursts.
func (f *finder) leakByShape(blocks []*timeline.Block, end timeline.Moment) (int, []*timeline.Block) {
	least := leastBursts
	if mayBeUnrelated(blocks) {
		least = leastMixedSteps
	}
	if len(blocks) < least {
		return 0, nil
	}
	bursts, usualGap := evenBursts(blocks, least)
	bursts = withoutSetUp(bursts)
	made := slices.Concat(bursts...)
	first, last := made[0].From, made[len(made)-1].From
	if len(bursts) < least || last-first < end/2 || (end-last)/3 > usualGap || !alike(bursts) {
		return 0, nil
	}
	floor := func(i int) device.Size { return slices.Min(f.t.Allocated[bursts[i][0].From:bursts[i+1][0].From]) }
	// The first burst makes more than its share, and the last may be unfinished.
	from, to := 1, len(bursts)-2
	added := sizeOf(slices.Concat(bursts[from+1 : to+1]...))
	if floor(to)-floor(from) < max(added/2, 1) {
		return 0, nil
	}
	return len(bursts), made
}

// evenBursts splits blocks at the gaps of which there are enough to make the least
// number of bursts. It drops the bursts that come before a far longer gap.
func evenBursts(blocks []*timeline.Block, least int) (bursts [][]*timeline.Block, usualGap timeline.Moment) {
	gaps := make([]timeline.Moment, len(blocks)-1)
	for i := range gaps {
		gaps[i] = blocks[i+1].From - blocks[i].From
	}
	usualGap = slices.Sorted(slices.Values(gaps))[len(gaps)-least+1]
	start := 0
	for i, gap := range gaps {
		if gap <= usualGap/2 {
			continue
		}
		bursts = append(bursts, blocks[start:i+1])
		start = i + 1
		if gap/4 > usualGap {
			bursts = nil
		}
	}
	return append(bursts, blocks[start:]), usualGap
}

// risingPeaks looks for steps that free what they make, and each need more than the last.
func (f *finder) risingPeaks(end timeline.Moment) Growth {
	// The first steps of any training need more and more, as gradients and then the optimizer's state appear.
	warmingUp := slices.ContainsFunc(f.ranges, timeline.Range.IsOptimizerStep) && (!f.marked || f.stepAt(end) < leastKnownSteps)
	if end < stretches || warmingUp {
		return Growth{}
	}
	live := f.t.Allocated
	var peaks [stretches]device.Size
	for i := range peaks {
		peaks[i] = slices.Max(live[int(end)*i/stretches : int(end)*(i+1)/stretches+1])
	}
	first, last := peaks[0], peaks[stretches-1]
	for i := 1; i < stretches; i++ {
		if peaks[i]-peaks[i-1] <= max((last-first)/(4*stretches), 0) {
			return Growth{}
		}
	}
	if last-first < max(last/partRisen, leastLeft) || f.t.Turnover(end)/leastBursts < last {
		return Growth{}
	}
	fellBack := slices.Min(live[end/2:end+1]) < first // A pass over the layers never does.
	if !fellBack && f.withinOnePass(end/stretches, end-end/stretches) {
		return Growth{}
	}
	return Growth{Pattern: Rising, Bytes: last - first, Peak: last}
}

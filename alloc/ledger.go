package alloc

import "github.com/segalloc/segalloc/device"

// gauge is one of the statistics that change on a cache hit.
type gauge uint

const (
	activeBlocks gauge = iota
	activeBytes
	requestedBytes
	fragmentBlocks // PyTorch's inactive_split: free blocks in segments that are in use
	fragmentBytes
	allocations    // the twin of activeBlocks: they differ only by pending frees
	allocatedBytes // the twin of activeBytes
	gauges
)

// base returns the gauge that stands for g on a hit: itself, or the first of two twins.
func (g gauge) base() gauge {
	if g >= allocations {
		return g - allocations
	}
	return g
}

// Each gauge is kept for each size pool, and for both together.
const (
	bothKinds = kinds
	tallies   = kinds + 1
)

type counts [gauges]int64

// eachGauge yields every gauge of every tally.
func eachGauge(yield func(kind, gauge) bool) {
	for k := range tallies {
		for g := range gauges {
			if !yield(k, g) {
				return
			}
		}
	}
}

// ledger keeps gauges as the room that is left below a share of their peaks, so that
// one subtraction both counts and shows whether a peak may have been passed.
// A hit touches nothing but hot.
type ledger struct {
	hot [tallies]struct {
		room  [allocations]int64 // the lesser of two twins'
		added [allocations]int64 // all increases, summed; not kept for bothKinds
	}
	overdrawn bool            // a room may be negative
	beyond    [tallies]counts // a twin's room, less the lesser one
	share     [tallies]counts
}

func (l *ledger) room(k kind, g gauge) int64  { return l.hot[k].room[g.base()] + l.beyond[k][g] }
func (l *ledger) value(k kind, g gauge) int64 { return l.share[k][g] - l.room(k, g) }
func (l *ledger) added(k kind, g gauge) int64 { return l.hot[k].added[g.base()] }

// raise returns a negative number if a share is now passed. k%kinds spares a bounds check.
func (l *ledger) raise(k kind, g gauge, by int64) int64 {
	own, both := &l.hot[k%kinds], &l.hot[bothKinds]
	own.added[g] += by
	x, y := own.room[g]-by, both.room[g]-by
	own.room[g], both.room[g] = x, y
	return x | y
}

func (l *ledger) lower(k kind, g gauge, by int64) {
	l.hot[k%kinds].room[g] += by
	l.hot[bothKinds].room[g] += by
}

// fragments is one operation's net change in them.
type fragments struct {
	blocks int64
	bytes  device.Size
}

func (l *ledger) allocate(k kind, size, requested device.Size, f fragments) {
	short := l.raise(k, activeBlocks, 1) | l.raise(k, activeBytes, int64(size)) | l.raise(k, requestedBytes, int64(requested))
	if f.bytes > 0 { // an idle segment was split
		short |= l.raise(k, fragmentBlocks, 1) | l.raise(k, fragmentBytes, int64(f.bytes))
	} else {
		l.lower(k, fragmentBlocks, -f.blocks)
		l.lower(k, fragmentBytes, -int64(f.bytes))
	}
	if short < 0 {
		l.overdrawn = true
	}
}

func (l *ledger) free(k kind, size, requested device.Size, f fragments) {
	l.lower(k, activeBlocks, 1)
	l.lower(k, activeBytes, int64(size))
	l.lower(k, requestedBytes, int64(requested))
	if f.bytes <= 0 { // the segment is idle
		l.lower(k, fragmentBlocks, -f.blocks)
		l.lower(k, fragmentBytes, -int64(f.bytes))
		return
	}
	l.hot[k%kinds].added[fragmentBlocks] += f.blocks >> 63 & 1 // raise would count -1 as an increase; this cancels that
	if l.raise(k, fragmentBlocks, f.blocks)|l.raise(k, fragmentBytes, int64(f.bytes)) < 0 {
		l.overdrawn = true
	}
}

// complete is free for a block that is pending.
func (l *ledger) complete(k kind, size, requested device.Size, f fragments) {
	l.pend(k, -1, -size)
	l.free(k, size, requested, f)
}

// pend books blocks that are active and no longer allocated.
func (l *ledger) pend(k kind, blocks int64, size device.Size) {
	for _, k := range [...]kind{k, bothKinds} {
		l.widen(k, allocations, blocks)
		l.widen(k, allocatedBytes, int64(size))
	}
}

// widen adds to one gauge's room, and not to its twin's.
func (l *ledger) widen(k kind, g gauge, by int64) {
	base := g.base()
	if twin := base + allocations; twin < gauges {
		beyond := &l.beyond[k]
		beyond[g] += by
		by = min(beyond[base], beyond[twin])
		beyond[base] -= by
		beyond[twin] -= by
	}
	l.hot[k].room[base] += by
}

// setRoom changes a share and leaves the gauge's value as it is.
func (l *ledger) setRoom(k kind, g gauge, room int64) {
	by := room - l.room(k, g)
	l.share[k][g] += by
	l.widen(k, g, by)
}

// giveUpRoom makes each share the gauge's value.
func (l *ledger) giveUpRoom() {
	for k, g := range eachGauge {
		l.setRoom(k, g, 0)
	}
}

// cover brings each room that is negative up to zero, and adds what that took to the
// counts that the rooms are measured from: a leader's shares, or an account's peaks.
// It has no branch that depends on the values: which gauges are short is hard to predict.
func (l *ledger) cover(from *[tallies]counts) {
	l.overdrawn = false
	for k := range tallies {
		hot, beyond, from := &l.hot[k].room, &l.beyond[k], &from[k]
		for g := activeBlocks; g <= activeBytes; g++ {
			short := max(-hot[g], 0)
			hot[g] += short
			for twin := g; twin < gauges; twin += allocations {
				spared := min(beyond[twin], short)
				beyond[twin] -= spared
				from[twin] += short - spared
			}
		}
		for g := requestedBytes; g < allocations; g++ {
			short := max(-hot[g], 0)
			hot[g] += short
			from[g] += short
		}
	}
}

func (l *ledger) forgetAdded() {
	for k := range kinds {
		clear(l.hot[k].added[:])
	}
}

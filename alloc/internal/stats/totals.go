package stats

import (
	"iter"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
)

// Totals is the peaks and sums of a set of shards: those of one pool, or all of a device's.
type Totals struct {
	// The lock of Peaks guards these fields.
	peak    table
	granted table // This is the sum of the shards' quotas.
	highest int64 // This is the highest peak of AllocatedBytes before the last reset.

	// The caller guards these fields.
	departed [sizes.Pools]Counts // These are the increases in shards that have been removed.
	atReset  [sizes.Pools]Counts // These are the values when the sums were last set to zero.
}

// Reading is one quantity over time.
type Reading struct {
	Current, Peak        int64
	Increases, Decreases int64
}

// Change adds to the quantity, which may be to subtract from it.
func (r *Reading) Change(by int64) {
	r.Current += by
	r.Peak = max(r.Peak, r.Current)
	r.Increases += max(by, 0)
	r.Decreases += max(-by, 0)
}

// Readings has a Reading for each size pool, and for BothPools.
type Readings [BothPools + 1]Reading

// Change adds to the quantity in one size pool, and so in BothPools.
func (r *Readings) Change(pool sizes.Pool, by int64) {
	r[pool].Change(by)
	r[BothPools].Change(by)
}

// ResetPeaks sets each peak to the current value.
func (r *Readings) ResetPeaks() {
	for i := range r {
		r[i].Peak = r[i].Current
	}
}

// ResetSums sets the increases and the decreases to zero.
func (r *Readings) ResetSums() {
	for i := range r {
		r[i].Increases, r[i].Decreases = 0, 0
	}
}

// Gauges has the Readings of each gauge.
type Gauges [gauges]Readings

// read implements [Peaks.Read].
func (t *Totals) read(shards iter.Seq[*Shard]) (all Gauges) {
	var values table
	for s := range shards {
		s.read(&values)
		for pool := range sizes.Pools {
			for g := range gauges {
				all[g][pool].Current += values[pool][g]
				all[g][pool].Increases += s.increase(pool, g)
			}
		}
	}
	for g := range gauges {
		both := &all[g][BothPools]
		for pool := range sizes.Pools {
			r := &all[g][pool]
			r.Increases += t.departed[pool][g]
			r.Decreases = t.atReset[pool][g] + r.Increases - r.Current
			both.Current += r.Current
			both.Increases += r.Increases
			both.Decreases += r.Decreases
		}
		// A shard may have passed a peak, and be waiting for its turn to rebalance.
		for pool := range all[g] {
			t.peak[pool][g] = max(t.peak[pool][g], all[g][pool].Current)
			all[g][pool].Peak = t.peak[pool][g]
		}
	}
	return all
}

// ResetSums starts the increases and the decreases from zero. The caller lists the shards that
// count in t, and holds their locks. It resets every Totals of those shards before it unlocks them.
func (t *Totals) ResetSums(shards iter.Seq[*Shard]) {
	t.departed, t.atReset = [sizes.Pools]Counts{}, [sizes.Pools]Counts{}
	var values table
	for s := range shards {
		s.read(&values)
		clear(s.increases[:])
		for pool := range sizes.Pools {
			for g := range gauges {
				t.atReset[pool][g] += values[pool][g]
			}
		}
	}
}

// passed reports whether the quotas add up to more than some peak.
func (t *Totals) passed() bool {
	var signs int64
	for pool := range t.peak {
		for g := range gauges {
			signs |= t.peak[pool][g] - t.granted[pool][g]
		}
	}
	return signs < 0
}

// raisePeaks is right only while no shard has slack, because only then do the quotas equal the values.
func (t *Totals) raisePeaks() {
	for pool := range BothPools + 1 {
		for g := range gauges {
			t.raisePeak(pool, g)
		}
	}
}

func (t *Totals) raisePeak(pool sizes.Pool, g Gauge) {
	if t.granted[pool][g] > t.peak[pool][g] {
		t.peak[pool][g] = t.granted[pool][g]
	}
}

// addGranted changes the sums of the quotas for a size pool, which is small or large, and
// for BothPools. Its result is negative if one of those sums is then above its peak.
func (t *Totals) addGranted(pool sizes.Pool, g Gauge, change int64) int64 {
	own, both := t.granted[pool][g]+change, t.granted[BothPools][g]+change
	t.granted[pool][g], t.granted[BothPools][g] = own, both
	return (t.peak[pool][g] - own) | (t.peak[BothPools][g] - both)
}

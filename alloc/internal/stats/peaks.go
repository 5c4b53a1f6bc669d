package stats

import (
	"iter"
	"slices"
	"sync"

	"github.com/segalloc/segalloc/alloc/internal/sizes"
	"github.com/segalloc/segalloc/device"
)

const (
	// windowLength is how many rebalances make a window, at whose end the cheaper mode is chosen. It is enough for a few dozen
	// goroutines that are truly parallel to find quotas that they can keep.
	windowLength = 64
	// callsPerScan compares the two modes: to scan one shard in a rebalance costs about as much as four allocations in central mode.
	callsPerScan = 4
	// Central mode lasts for a number of reports. That is small at first, so that parallel goroutines are soon rid of the common
	// lock. Each window that chooses central mode again doubles it, until the windows in between cost next to nothing.
	shortestCentral = 1 << 9
	longestCentral  = 1 << 17
)

// Peaks deals out the quotas of one device. O is the type of the heaps that own the shards.
//
// Its own lock comes last in the allocator's order. It never takes a heap's lock: where it
// needs some, it names the heaps, and the caller locks them.
type Peaks[O any] struct {
	// Device is the totals of all shards.
	Device Totals

	mu       sync.Mutex
	enrolled []member[O] // These are the shards that may have slack.
	sealed   bool        // A caller relies on the locks of the enrolled shards, so no other shard may enrol.

	centralLeft   int    // This counts down the reports until central mode ends.
	centralLength int    // This is how long central mode last was, or 0 if the last window did not choose it.
	rebalances    int    // This counts the rebalances of the current window.
	scans, calls  uint64 // These count the shards that those rebalances scanned, and the allocations between them.
}

type member[O any] struct {
	shard      *Shard
	poolTotals *Totals
	owner      O
}

// Report takes in a shard's changes, under the shard's lock. If it returns true, the
// caller must release that lock and then rebalance, as [Peaks.BeginRebalance] describes.
func (p *Peaks[O]) Report(s *Shard, pool *Totals, owner O) (mustRebalance bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := member[O]{s, pool, owner}
	if s.enrolled {
		if len(p.enrolled) > 1 {
			return true
		}
		p.coverAlone(m)
		return false
	}
	mustRebalance = p.reportCentrally(m)
	if p.centralLeft > 0 {
		p.centralLeft--
	} else if !p.sealed {
		s.enrolled = true
		s.calls = 1 // The shard is at work, even if this report is of a free.
		s.updateBounds()
		p.enrolled = append(p.enrolled, m)
	}
	return mustRebalance
}

// reportCentrally makes a shard's quotas equal its values. It reports whether a rebalance is needed.
func (p *Peaks[O]) reportCentrally(m member[O]) bool {
	s := m.shard
	var signs int64 // See passOnChanges.
	for pool := range sizes.Pools {
		if s.changed[pool] {
			signs |= p.passOnChanges(m, pool)
		}
	}
	s.changed, s.overQuota = [sizes.Pools]bool{}, false
	if signs >= 0 {
		return false
	}
	if len(p.enrolled) > 0 {
		return true
	}
	p.Device.raisePeaks()
	m.poolTotals.raisePeaks()
	return false
}

// passOnChanges makes the quotas of a shard that had no slack equal its values
// again, after changes in one size pool. Its result is negative if a peak has been passed:
// it is the OR of every difference between a peak and its sum, which spares a hit a branch for each.
func (p *Peaks[O]) passOnChanges(m member[O], pool sizes.Pool) (signs int64) {
	s := m.shard
	pool %= sizes.Pools // This spares the bounds checks.
	values, pending := &s.values[pool], &s.pending[pool]
	pass := func(g Gauge, value int64) int64 {
		change := value - s.quota[pool][g]
		s.quota[pool][g] = value
		s.quota[BothPools][g] += change
		return m.poolTotals.addGranted(pool, g, change) | p.Device.addGranted(pool, g, change)
	}
	// A loop over the gauges would make a hit in central mode a sixth slower.
	signs |= pass(ActiveBlocks, values[ActiveBlocks])
	signs |= pass(ActiveBytes, values[ActiveBytes])
	signs |= pass(RequestedBytes, values[RequestedBytes])
	signs |= pass(FragmentBlocks, values[FragmentBlocks])
	signs |= pass(FragmentBytes, values[FragmentBytes])
	signs |= pass(AllocatedBlocks, values[ActiveBlocks]-pending[ActiveBlocks])
	signs |= pass(AllocatedBytes, values[ActiveBytes]-pending[ActiveBytes])
	return signs
}

// takeSlack makes a shard's quotas equal its values.
func (p *Peaks[O]) takeSlack(m member[O]) {
	s := m.shard
	var values table
	s.read(&values)
	for pool := range BothPools + 1 {
		for g := range gauges {
			p.grant(m, pool, g, values[pool][g]-s.quota[pool][g])
		}
	}
	s.overQuota = false
	s.updateBounds()
}

// coverAlone is for the only enrolled shard. No other shard has slack, so the quotas
// of a gauge that it has passed add up to the true total, and the peaks can be raised at once.
func (p *Peaks[O]) coverAlone(m member[O]) {
	s := m.shard
	var values table
	s.read(&values)
	for pool := range BothPools + 1 {
		for g := range gauges {
			if need := values[pool][g] - s.quota[pool][g]; need > 0 {
				p.grant(m, pool, g, need)
				m.poolTotals.raisePeak(pool, g)
				p.Device.raisePeak(pool, g)
			}
		}
	}
	s.overQuota = false
	s.updateBounds()
}

func (p *Peaks[O]) grant(m member[O], pool sizes.Pool, g Gauge, more int64) {
	m.shard.quota[pool][g] += more
	m.poolTotals.granted[pool][g] += more
	p.Device.granted[pool][g] += more
}

// BeginRebalance returns the owners of the shards that may have slack, and keeps that set from growing until
// EndRebalance. In between, the caller locks those shards and calls Rebalance. Only one caller at a time may do so.
func (p *Peaks[O]) BeginRebalance(buffer []O) []O {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sealed = true
	for _, m := range p.enrolled {
		buffer = append(buffer, m.owner)
	}
	return buffer
}

// Rebalance brings every peak up to date, and gives more quota to the shards that have passed theirs.
// The caller holds the locks of all enrolled shards, and gives the pool of the shard whose report it follows.
func (p *Peaks[O]) Rebalance(pool *Totals) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, m := range p.enrolled {
		if m.shard.overQuota {
			p.coverAmongOthers(m)
		}
	}
	passed := p.Device.passed() || pool.passed()
	if passed || slices.ContainsFunc(p.enrolled, func(m member[O]) bool { return m.poolTotals.passed() }) {
		p.takeAllSlack()
		pool.raisePeaks()
	}
	p.dismissUnused()
	p.judgeWindow()
}

// EndRebalance lets shards enrol again. The caller must have finished with [Peaks.Allocated], which reads every enrolled shard.
func (p *Peaks[O]) EndRebalance() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sealed = false
}

// coverAmongOthers gives a shard what it needs, and half of what would be left below the peaks if every
// enrolled shard came for as much. So a shard that climbs comes back seldom where there is plenty of
// room, and where there is little, each shard gets just what it uses and none takes another's.
func (p *Peaks[O]) coverAmongOthers(m member[O]) {
	s := m.shard
	var values table
	s.read(&values)
	for pool := range BothPools + 1 {
		for g := range gauges {
			need := values[pool][g] - s.quota[pool][g]
			if need <= 0 {
				continue
			}
			room := min(m.poolTotals.peak[pool][g]-m.poolTotals.granted[pool][g], p.Device.peak[pool][g]-p.Device.granted[pool][g])
			p.grant(m, pool, g, need+max(room-need*int64(len(p.enrolled)), 0)/2)
		}
	}
	s.overQuota = false
	s.updateBounds()
}

// takeAllSlack makes every quota equal its value, and raises the peaks that have then been passed.
func (p *Peaks[O]) takeAllSlack() {
	for _, m := range p.enrolled {
		p.takeSlack(m)
	}
	p.Device.raisePeaks()
	for _, m := range p.enrolled {
		m.poolTotals.raisePeaks()
	}
}

// dismissUnused takes the slack of the shards that have not been used lately, so that no rebalance need look at them.
// A goroutine makes no calls while it waits behind the others to rebalance, so its shard is given time for that.
func (p *Peaks[O]) dismissUnused() {
	grace := min(2*len(p.enrolled), windowLength)
	p.enrolled = slices.DeleteFunc(p.enrolled, func(m member[O]) bool {
		s := m.shard
		s.unusedFor++
		if s.calls > 0 {
			s.unusedFor = 0
		}
		p.calls += s.calls
		s.calls = 0
		if s.unusedFor < grace {
			return false
		}
		p.takeSlack(m)
		s.enrolled = false
		return true
	})
}

// judgeWindow starts central mode if the last rebalances have cost more than that would have.
func (p *Peaks[O]) judgeWindow() {
	p.rebalances++
	p.scans += uint64(len(p.enrolled))
	if p.rebalances < windowLength {
		return
	}
	if p.calls < p.scans*callsPerScan {
		p.centralLength = min(max(2*p.centralLength, shortestCentral), longestCentral)
		p.centralLeft = p.centralLength
		p.dismissAll()
	} else {
		p.centralLength = 0
	}
	p.rebalances, p.scans, p.calls = 0, 0, 0
}

func (p *Peaks[O]) dismissAll() {
	p.takeAllSlack()
	for _, m := range p.enrolled {
		m.shard.enrolled = false
	}
	p.enrolled = slices.Delete(p.enrolled, 0, len(p.enrolled))
}

// Remove takes out a shard whose gauges are all zero, under its lock.
func (p *Peaks[O]) Remove(s *Shard, pool *Totals) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.takeSlack(member[O]{shard: s, poolTotals: pool})
	if s.enrolled {
		p.enrolled = slices.DeleteFunc(p.enrolled, func(m member[O]) bool { return m.shard == s })
		s.enrolled = false
	}
	for _, t := range [...]*Totals{pool, &p.Device} {
		for sizePool := range sizes.Pools {
			for g := range gauges {
				t.departed[sizePool][g] += s.increase(sizePool, g)
			}
		}
	}
}

// Read returns every gauge of t. The caller lists the shards that count in t, and holds their locks.
func (p *Peaks[O]) Read(t *Totals, shards iter.Seq[*Shard]) Gauges {
	p.mu.Lock()
	defer p.mu.Unlock()
	return t.read(shards)
}

// ResetPeaks sets the peaks of t to its current values. The caller holds the locks of all shards.
func (p *Peaks[O]) ResetPeaks(t *Totals) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dismissAll()
	p.centralLeft = 0
	t.highest = max(t.highest, t.peak[BothPools][AllocatedBytes])
	t.peak = t.granted
}

// Highest returns the most bytes that were ever allocated in t. No reset lowers it, so that placement can depend on it.
func (p *Peaks[O]) Highest(t *Totals) device.Size {
	p.mu.Lock()
	defer p.mu.Unlock()
	return device.Size(max(t.highest, t.peak[BothPools][AllocatedBytes]))
}

// Allocated returns the bytes that are allocated in a pool. The caller holds the locks
// of all shards, or those of the enrolled shards between BeginRebalance and EndRebalance.
func (p *Peaks[O]) Allocated(pool *Totals) device.Size {
	p.mu.Lock()
	defer p.mu.Unlock()
	var values table
	bytes := pool.granted[BothPools][AllocatedBytes]
	for _, m := range p.enrolled {
		if m.poolTotals == pool {
			m.shard.read(&values)
			bytes -= m.shard.quota[BothPools][AllocatedBytes] - values[BothPools][AllocatedBytes]
		}
	}
	return device.Size(bytes)
}

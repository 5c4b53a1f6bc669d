package alloc

import (
	"context"
	"errors"
	"math"

	"github.com/segalloc/segalloc/device"
)

// maxRaces bounds the attempts that are made only because other goroutines keep
// taking and leaving memory. Busy neighbours must not put a failure off until the timeout.
const maxRaces = 500

// acquire takes the steps that the package comment lists, from the second on.
func (m *miss) acquire() error {
	if m.fitsBeside(0, 0) {
		if done, err := m.growOrBorrow(); done || err != nil {
			return err
		}
		if m.torch.ThrowOnOOM && m.overLimit() {
			m.heap.pool.count(func(c *Counters) { c.OOMRejections++ })
			return m.fail(m.heap.pool.explain(m.size, m.least, nil))
		}
		m.heap.pool.count(func(c *Counters) { c.AllocRetries++ })
	}
	for allocated := device.Size(math.MaxInt64); ; {
		var left obstacles
		if m.fitsBeside(0, 0) {
			m.heap.pool.count(func(c *Counters) { c.SyncAllStreams++ })
			if done, err := m.squeeze(&left); done || err != nil {
				return err
			}
		} else if done, err := m.searchAnywhere(); done || err != nil || m.borrow() {
			return err // no segment could fit, but a cached block did
		}
		oom := m.heap.pool.explain(m.size, m.least, left.err())
		if m.config.onOOM == nil || oom.Allocated >= allocated {
			return m.fail(oom)
		}
		if allocated = oom.Allocated; !m.config.onOOM(oom) {
			return m.fail(oom)
		}
	}
}

// growOrBorrow is the attempt before the whole cache is asked for.
func (m *miss) growOrBorrow() (done bool, err error) {
	switch p := m.heap.pool; {
	case p.lockstep:
		done, err = m.catchUp()
	case p.policy == Torch:
		m.collectGarbage()
	default:
		if done, err = m.economise(); !done && err == nil {
			m.widen()
		}
	}
	if !done && err == nil {
		done, err = m.grow(m.wanted)
	}
	if done || err != nil || m.torch.ThrowOnOOM && m.overLimit() {
		return done, err
	}
	if m.borrow() {
		return true, nil
	}
	if m.releaseOversize() {
		return m.grow(m.wanted)
	}
	return false, nil
}

// borrow serves a request of the default pool's from a lent pool's cache.
func (m *miss) borrow() bool {
	if !m.heap.pool.isDefault() {
		return false
	}
	for _, h := range m.allHeaps(func(p *Pool) bool { return p.lent }) {
		if h.stream == m.heap.stream {
			h.reapFinished()
			if found, _ := m.searchIn(h, (*heap).bestFit); found {
				return true
			}
		}
	}
	return false
}

// overLimit reports whether a limit, rather than the device, stands in the way.
func (m *miss) overLimit() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	own, shared := m.heap.pool.room()
	return m.least > min(own, shared)
}

// fitsBeside reports whether there could be room if only so much else were reserved,
// in the pool and in all. If not, releasing or waiting for the rest would be for nothing.
func (m *miss) fitsBeside(inPool, inAll device.Size) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return max(m.least, inPool+m.rounded) <= m.heap.pool.ceiling() &&
		max(m.least, inAll+m.rounded) <= min(m.ceiling(), m.info.Capacity)
}

// liveBytes leaves out paused pools, whose blocks take no memory.
func (m *miss) liveBytes() (inPool, inAll device.Size) {
	m.lockAll()
	defer m.unlockAll()
	return m.liveBytesLocked()
}

// liveBytesLocked needs every lock.
func (m *miss) liveBytesLocked() (inPool, inAll device.Size) {
	for _, p := range m.pools {
		if !p.paused {
			inAll += p.bytes(allocatedBytes)
		}
	}
	return m.heap.pool.bytes(allocatedBytes), inAll
}

// grow serves the request from a new segment. It reports false, with no error, if there is no room for one.
func (m *miss) grow(size device.Size) (done bool, err error) {
	h := m.heap
	seg, err := m.mapSegment(h, m.kind, size, m.note.allocatedAt())
	if m.crowded = errors.Is(err, errCrowded); m.crowded || errors.Is(err, ErrOutOfMemory) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	m.mu.Lock()
	h.mu.Lock()
	h.incoming--
	m.mu.Unlock()
	defer h.unlock()
	seg.roomy = m.roomy && size == m.wanted
	n := h.adopt(seg) // even if h has closed meanwhile: the segment is then released like any idle one
	if err := h.checkOpen(); err != nil {
		return false, err
	}
	m.take(n)
	return true, nil
}

// donors chooses the pools whose idle segments could help: at its own limit, only the pool itself.
func (m *miss) donors() poolFilter {
	p, least := m.heap.pool, m.least
	m.mu.Lock()
	own, _ := p.room()
	m.mu.Unlock()
	return func(other *Pool) bool {
		return other == p && !p.lockstep || least <= own && other.yields()
	}
}

// squeeze releases all it can and tries again, until nothing is in flight any
// more or the timeout ends. It leaves in left what stood in the way.
func (m *miss) squeeze(left *obstacles) (done bool, err error) {
	ctx, cancel := m.bounded(context.Background())
	defer cancel()
	alive, races := answered{}, 0
	waitOut(ctx, left, func(now *obstacles) {
		donors := m.donors()
		m.debug.flush()
		m.reapAll(donors, now)
		// An idle segment that the policy would not pin is better released.
		if done, err = m.search(); !done && err == nil {
			m.reclaimed = m.releaseBriefly(donors, alive, now) || m.reclaimed
			m.followUp(m.allReleasing(), now)
			m.noteGrowth(everyPool, now)
			done, err = m.searchAnywhere()
		}
		if !done && err == nil {
			unmaps, _ := m.releases()
			if done, err = m.grow(m.least); !done && err == nil {
				done = m.borrow()
			}
			if !now.waiting && races < maxRaces && (m.crowded || m.loosenedSince(donors, unmaps, now.failure != nil)) {
				now.waiting, races = true, races+1
			}
		}
		if done || err != nil || !m.fitsBeside(m.liveBytes()) {
			*now = obstacles{failure: now.failure} // nothing is worth waiting for
		}
	})
	return done, err
}

// releases returns how many segments have ever been unmapped, and how many are on their way.
func (a *Allocator) releases() (finished uint64, underWay int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.unmaps, len(a.releasing)
}

// loosenedSince reports whether other goroutines have let go of memory that stood
// in the way of a failed attempt. A segment is looked for in the order in which
// it travels, idle, releasing, unmapped, so it cannot slip between the looks.
// If releases are failing, only the last counts.
func (a *Allocator) loosenedSince(donors poolFilter, unmaps uint64, failing bool) bool {
	idle := 0
	for _, c := range a.listIdle(donors) {
		if !c.timeline().skips(c.since) {
			idle++
		}
	}
	finished, underWay := a.releases()
	return finished != unmaps || !failing && idle+underWay > 0
}

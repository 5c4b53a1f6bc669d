package alloc

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// maxRaces bounds the attempts that are made only because other goroutines keep
// taking and leaving memory. Busy neighbours must not put a failure off until the timeout.
const maxRaces = 500

// miss is an allocation that the cache could not serve at once. Its methods take their own locks.
type miss struct {
	*Allocator
	heap *heap
	request
	wanted, least device.Size // segment sizes
	reclaimed     bool
	crowded       bool  // the last attempt lost to a segment that another goroutine was mapping
	block         Block // the result
}

func (a *Allocator) allocSlow(h *heap, r request) (Block, error) {
	m := miss{Allocator: a, heap: h, request: r}
	h.reap(math.MaxUint64, new(obstacles))
	if found, err := m.search(); found || err != nil {
		return m.block, err
	}
	wanted, least := a.config.policy.segmentSizes(r)
	m.wanted, m.least = wanted.RoundUp(a.info.Granularity), least.RoundUp(a.info.Granularity)

	err := m.acquire()
	if m.reclaimed {
		a.count(&a.books.Reclaims)
	}
	return m.block, err
}

// acquire takes the steps that the package comment lists, from the second on.
func (m *miss) acquire() error {
	if m.fitsBeside(0) {
		if m.config.policy == Lean {
			m.reclaimed = m.makeRoom(m.wanted)
		}
		if done, err := m.grow(m.wanted); done || err != nil {
			return err
		}
		m.count(&m.books.AllocRetries)
	}
	for allocated := device.Size(math.MaxInt64); ; {
		var left obstacles
		if m.fitsBeside(0) {
			m.count(&m.books.SyncAllStreams)
			if done, err := m.squeeze(&left); done || err != nil {
				return err
			}
		}
		oom := m.describeOOM(m.size, left.err())
		if m.config.onOOM == nil || oom.Allocated >= allocated {
			return m.fail(oom)
		}
		if allocated = oom.Allocated; !m.config.onOOM(oom) {
			return m.fail(oom)
		}
	}
}

// fitsBeside reports whether there could be room if only so much else were
// reserved. If not, releasing or waiting for the rest would be for nothing.
func (m *miss) fitsBeside(taken device.Size) bool {
	need := max(m.least, taken+m.rounded)
	m.mu.Lock()
	defer m.mu.Unlock()
	return need <= m.info.Capacity && (m.config.limit == 0 || need <= m.config.limit)
}

func (a *Allocator) allocated() device.Size {
	a.lockAll()
	defer a.unlockAll()
	return device.Size(a.total(bothKinds, allocatedBytes))
}

// search looks in the cache.
func (m *miss) search() (found bool, err error) {
	h := m.heap
	h.mu.Lock()
	defer h.unlock()
	if err := h.checkOpen(); err != nil {
		return false, err
	}
	n := h.free[m.kind].bestFit(m.rounded)
	if n != nil {
		m.block = h.carve(n, m.size, m.rounded)
	}
	return n != nil, nil
}

// grow serves the request from a new segment. It reports false, with no error, if there is no room for one.
func (m *miss) grow(size device.Size) (done bool, err error) {
	h := m.heap
	seg, err := m.mapSegment(h, m.kind, size)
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
	n := h.adopt(seg) // even if h has closed meanwhile: the segment is then released like any idle one
	if err := h.checkOpen(); err != nil {
		return false, err
	}
	m.block = h.carve(n, m.size, m.rounded)
	return true, nil
}

// squeeze releases all it can and tries again, until nothing is in flight any
// more or the timeout ends. It leaves in left what stood in the way.
func (m *miss) squeeze(left *obstacles) (done bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), m.config.timeout)
	defer cancel()
	alive, races := answered{}, 0
	waitOut(ctx, left, func(now *obstacles) {
		m.reapAll(now)
		if done, err = m.search(); !done && err == nil {
			m.reclaimed = m.releaseBriefly(alive, now) || m.reclaimed
			m.followUp(m.allReleasing(), now)
			m.noteGrowth(now)
			done, err = m.search()
		}
		if !done && err == nil {
			unmaps, _ := m.releases()
			done, err = m.grow(m.least)
			if !now.waiting && races < maxRaces && (m.crowded || m.loosenedSince(unmaps, now.failure != nil)) {
				now.waiting, races = true, races+1
			}
		}
		if done || err != nil || !m.fitsBeside(m.allocated()) {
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
func (a *Allocator) loosenedSince(unmaps uint64, failing bool) bool {
	idle := len(a.idleSegments())
	finished, underWay := a.releases()
	return finished != unmaps || !failing && idle+underWay > 0
}

func (a *Allocator) describeOOM(size device.Size, cause error) *OOMError {
	e := &OOMError{Device: a.info, Requested: size, Cause: cause}
	if free, err := a.dev.Available(); err == nil {
		e.DeviceFree = free
	} else {
		e.Cause = errors.Join(cause, fmt.Errorf("asking for the device's free memory: %w", err))
	}
	a.lockAll()
	defer a.unlockAll()
	e.Limit, e.Reserved = a.config.limit, a.books.reserved.All.Current
	e.Allocated = device.Size(a.total(bothKinds, allocatedBytes))
	e.Pending = device.Size(a.total(bothKinds, activeBytes)) - e.Allocated
	return e
}

func (m *miss) fail(e *OOMError) error {
	m.count(&m.books.OOMs)
	m.events.publish(m.events.record(nil, trace.Event{Action: trace.OOM, Stream: m.heap.stream.id, Size: m.rounded, DeviceFree: e.DeviceFree})...)
	return e
}

package alloc

import (
	"math"

	"github.com/segalloc/segalloc/device"
)

// leeway is memory that Lean spends to stop reclaiming. It is granted in a loop
// of fixed shapes, and where reclaims hold the device up. Hits read their heap's copy.
type leeway struct {
	extra device.Size // above the peak
	stake device.Size // the most to risk on one segment: near a limit, pinning would be a failure
}

// A reclaim that has to wait for the device, or that takes registrations that
// collectives have set up, adds to the strain, and any other takes 1 off. WithLeeway fixes it.
const (
	strainOfOne = 4
	mostStrain  = 20
	strainShare = 400 // each unit grants this part of the peak, so at most 5% in all
)

// thrift is the allocator's memory of its reclaims. Allocator.mu guards it.
type thrift struct {
	highWater device.Size // the most ever reserved
	mostLive  device.Size // the most that any miss has seen, its request included
	strain    int
	looping   bool
	extra     device.Size
	outside   device.Size // of the device, and not ours, at the last look
	grants    int         // that have needed it
}

// grant works the leeway out anew after a reclaim or a hand-over, and passes it to the heaps.
func (m *miss) grant(costly bool) thrift {
	a := m.Allocator
	a.measureOutside()
	a.lockAll()
	defer a.unlockAll()
	switch {
	case a.config.leeway > 0:
		a.strain = max(int(math.Round(a.config.leeway*strainShare)), 1)
	case costly:
		a.strain = min(a.strain+strainOfOne, mostStrain)
	default:
		a.strain = max(a.strain-1, 0)
	}
	stake := a.stake()
	var forLoops device.Size
	for _, h := range a.heaps {
		// Near a limit, a loop keeps reclaiming.
		if l := h.loop; l != nil && (h == m.heap || !l.lapsed(h.clock)) {
			if extra := l.extra(a.mostLive, len(a.heaps)); extra <= stake {
				forLoops = max(forLoops, extra)
			}
		}
	}
	a.looping = forLoops > 0
	a.extra = max(forLoops, min(a.mostLive/strainShare*device.Size(a.strain), stake))
	a.passOnLeeway(stake)
	return a.thrift
}

// remeasure is how many grants one look at the device's free memory serves. The call is slow, and the device may be idle during it.
const remeasure = 16

// measureOutside asks the device what others have taken, from the first leeway on. It takes a.mu.
func (a *Allocator) measureOutside() {
	a.mu.Lock()
	due := false
	if a.parent == nil && a.extra+a.outside != 0 {
		due, a.grants = a.grants%remeasure == 0, a.grants+1
	}
	a.mu.Unlock()
	if !due {
		return
	}
	if available, err := a.dev.Available(); err == nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.outside = max(a.info.Capacity-available-a.reserved.All.Current, 0)
	}
}

// attainable is the most that could be reserved. It needs a.mu.
func (a *Allocator) attainable() device.Size { return min(a.ceiling(), a.info.Capacity-a.outside) }

// stakeShare is the part of the room above the peak that may be risked.
const stakeShare = 8

// stake needs a.mu.
func (a *Allocator) stake() device.Size { return max(a.attainable()-a.mostLive, 0) / stakeShare }

// passOnLeeway gives it to the heaps that can afford it under their pools' limits. It needs every lock.
func (a *Allocator) passOnLeeway(most device.Size) {
	for _, h := range a.heaps {
		h.leeway = leeway{}
		if stake := min(most, (h.pool.ceiling()-h.pool.mostLive)/stakeShare); h.pool.learns() && a.extra <= stake {
			h.leeway = leeway{a.extra, stake}
		}
	}
}

// searchFamiliar is the last look before a reclaim, under WithLeeway. A segment that the site's
// largest request would fill wastes nothing in the largest step, and is spare in a smaller one.
// To release it would only have the next large step map it again.
func (m *miss) searchFamiliar() (found bool, err error) {
	if m.config.leeway == 0 || m.kind == small {
		return false, nil
	}
	return m.searchIn(m.heap, func(h *heap, r request) *node {
		s, n := h.known(h.site()), h.bestFit(r)
		if largest := s.largest.size(); n == nil || s.rise == 0 || n.seg.Size > min(largest+largest/16, r.rounded+h.stake) {
			return nil
		}
		return n
	})
}

// Each segment costs a collective milliseconds to set up, and to take down. So under
// strain, blocks that come and go share roomy segments, of up to this part of the
// peak, whose holes fit any shape. Blocks that can exceed giantShare have their own.
const (
	roomyShare = 24
	giantShare = 32
)

// widen makes the segment to map a roomy one, or for a giant one that will do for
// its site's largest if that is near, as far as that sets no new high.
func (m *miss) widen() {
	h := m.heap
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.strain == 0 || m.kind == small {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	s := h.known(h.site())
	if s.rise == 0 {
		return
	}
	own, shared := h.pool.room()
	room := min(max(m.highWater, m.mostLive+m.extra)-m.reserved.All.Current, own, shared) / h.unit * h.unit
	if largest := (s.largest + 1).size(); largest <= h.peak/giantShare {
		size := min(h.peak/roomyShare, s.rise.size()+m.rounded, room) / h.unit * h.unit
		m.wanted, m.roomy = max(m.wanted, size), size >= m.wanted
	} else if size := min(largest.RoundUp(h.unit), room); size <= m.wanted+m.wanted/4 {
		m.wanted = max(m.wanted, size)
	}
}

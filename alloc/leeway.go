package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

// leeway is memory that Lean spends to stop reclaiming. It is granted in a loop
// of fixed shapes, and where reclaims hold the device up. Hits read their heap's copy.
type leeway struct {
	extra device.Size // above the peak
	stake device.Size // the most to risk on one segment: near a limit, pinning would be a failure
}

// A reclaim that has to wait for the device, or that takes registrations that
// collectives have set up, adds to the strain, and any other takes 1 off.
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
}

// grant works the leeway out anew after a reclaim or a hand-over, and passes it to the heaps.
func (m *miss) grant(costly bool) thrift {
	a := m.Allocator
	a.lockAll()
	defer a.unlockAll()
	if costly {
		a.strain = min(a.strain+strainOfOne, mostStrain)
	} else {
		a.strain = max(a.strain-1, 0)
	}
	stake := max(min(a.ceiling(), a.info.Capacity)-a.mostLive, 0) / 4
	var forLoops device.Size
	for _, h := range a.heaps {
		// Near a limit, a loop keeps reclaiming.
		if l := h.loop; l != nil && (h == m.heap || !l.lapsed(h.clock)) && l.extra(a.mostLive) <= stake {
			forLoops = max(forLoops, l.extra(a.mostLive))
		}
	}
	a.looping = forLoops > 0
	a.extra = max(forLoops, min(a.mostLive/strainShare*device.Size(a.strain), stake))
	for _, h := range a.heaps {
		if h.pool.learns() {
			h.leeway = leeway{a.extra, stake}
		}
	}
	return a.thrift
}

// Each segment costs a collective milliseconds to set up, and to take down. So under
// strain, blocks that come and go share roomy segments, of up to this part of the
// peak, whose holes fit any shape. Blocks that can exceed giantShare have their own.
const (
	roomyShare = 24
	giantShare = 32
)

// widen makes the segment to map a roomy one, as far as that sets no new high.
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
	if s.rise == 0 || s.largest.size() > h.peak/giantShare {
		return
	}
	own, shared := h.pool.room()
	room := min(max(m.highWater, m.mostLive+m.extra)-m.reserved.All.Current, own, shared)
	size := min(h.peak/roomyShare, room, s.rise.size()+m.rounded) / h.unit * h.unit
	m.wanted, m.roomy = max(m.wanted, size), size >= m.wanted
}

// noteRepeat shows the heap's loop detector a request that the cache could not serve within the peak.
func (m *miss) noteRepeat() {
	h := m.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.loop == nil {
		h.loop = new(loop)
	}
	h.loop.note(h.clock, h.live, m.rounded)
}

// loop notices a heap's reclaims that recur at a fixed interval. The heap's lock guards it.
type loop struct {
	seen     [256]beat
	period   uint64
	lastBeat uint64 // when a reclaim last came on the period
	nextLap  uint64
	laps     int
	strays   int // reclaims since lastBeat
}

type beat struct {
	live, size device.Size
	at, gap    uint64
}

func (l *loop) lapsed(now uint64) bool { return now > l.lastBeat+2*l.period }

func (l *loop) note(now uint64, live, size device.Size) {
	// A new one replaces an arbitrary one: by age, or by its own hash, some loops would never be seen.
	b := &l.seen[(now*scramble>>32^now)*scramble>>56]
	var gap uint64
	if i := slices.IndexFunc(l.seen[:], func(b beat) bool { return b.live == live && b.size == size }); i >= 0 {
		b = &l.seen[i]
		gap = now - b.at
	}
	if gap != 0 && (gap == b.gap || gap == l.period) {
		l.period, l.lastBeat, l.strays = gap, now, 0
		if now >= l.nextLap {
			// A model's layers repeat too, but briefly: short periods count for less in an old program.
			l.laps, l.nextLap = l.laps+1, now+max(gap, min(now/16, 1024))
		}
	} else if l.strays++; l.strays > 4 && l.lapsed(now) {
		l.laps = 0
	}
	*b = beat{live, size, now, gap}
}

// extra is 1% of the peak from the third lap. It rises by half a lap while it is
// slight, and then by an eighth, until the loop settles.
func (l *loop) extra(peak device.Size) device.Size {
	if l.laps < 3 {
		return 0
	}
	extra := peak/100 + 1
	for lap := 3; lap < l.laps && extra < 4*peak; lap++ {
		if extra < max(peak/50, slightLeeway) {
			extra += extra / 2
		} else {
			extra += extra / 8
		}
	}
	return extra
}

const slightLeeway = 64 * device.MiB

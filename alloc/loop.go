package alloc

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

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
	longest  uint64 // of the periods since the loop began: short loops nest in long ones
	lastBeat uint64 // when a reclaim last came on the period
	nextLap  uint64
	laps     int
	strays   int // reclaims since lastBeat
}

type beat struct {
	live, size device.Size
	at, gap    uint64
}

func (l *loop) lapsed(now uint64) bool { return now > l.lastBeat+2*l.longest }

func (l *loop) note(now uint64, live, size device.Size) {
	// A new one replaces an arbitrary one: by age, or by its own hash, some loops would never be seen.
	b := &l.seen[(now*scramble>>32^now)*scramble>>56]
	var gap uint64
	if i := slices.IndexFunc(l.seen[:], func(b beat) bool { return b.live == live && b.size == size }); i >= 0 {
		b = &l.seen[i]
		gap = now - b.at
	}
	if gap != 0 && (gap == b.gap || gap == l.period) {
		l.period, l.longest, l.lastBeat, l.strays = gap, max(gap, l.longest), now, 0
		if now >= l.nextLap {
			// A model's layers repeat too, but briefly: short periods count for less in an old program.
			l.laps, l.nextLap = l.laps+1, now+max(gap, min(now/16, 1024))
		}
	} else if l.strays++; l.strays > 4 && l.lapsed(now) {
		l.laps, l.longest = 0, 0
	}
	*b = beat{live, size, now, gap}
}

// extra is 1% of the peak from the third lap. It rises by half a lap while it is
// slight, and then by an eighth, until the loop settles. At most, each of so many
// heaps that take turns can keep segments for the whole peak.
func (l *loop) extra(peak device.Size, heaps int) device.Size {
	if l.laps < 3 {
		return 0
	}
	extra := max(peak/100, segmentUnit)
	for lap := 3; lap < l.laps && (extra < 4*peak || extra/device.Size(heaps) < peak+leanSpan); lap++ {
		if extra < max(peak/50, slightLeeway) {
			extra += extra / 2
		} else {
			extra += extra / 8
		}
	}
	return extra
}

const slightLeeway = 64 * device.MiB

package alloc

import "github.com/segalloc/segalloc/device"

const (
	siteBits = 12
	unitBits = 16 // sites and nodes keep sizes in units of 64 KiB
	rungs    = 128
	rungBits = 20 // a rung starts at 1 MiB
	scramble = 0x9e3779b97f4a7c15
)

// units is a size that fits in a node or a site.
type units uint32

func unitsOf(size device.Size) units { return units(min(size>>unitBits, 1<<31)) }
func (u units) size() device.Size    { return device.Size(u) << unitBits }

// site is what is known of the large requests that came after one pattern of
// allocations and frees. That pattern stands in for a call stack: it costs a shift,
// and stays the same when the shapes change. Sites that collide share an entry,
// which errs towards care.
type site struct {
	largest units
	rise    units // the most that live bytes rose while one of its blocks lived; 0 until one is freed
}

// birth is the state of its heap when a large block was allocated.
type birth struct {
	clock uint32
	live  units // with the block
}

// forecast is what a heap has learnt of the program. It sees only the heap's own
// calls, so it needs only the heap's lock.
type forecast struct {
	history    uint32      // the last 32 calls: 1 for an allocation, 0 for a free
	clock      uint64      // all calls
	live, peak device.Size // in large blocks
	leeway
	lessons *lessons // nil under the policies that do not learn, and before the first large segment
}

type lessons struct {
	// A ladder gives the highest that live has been since a given time, to within a
	// rung: left[i] is when it last fell below i rungs.
	scale uint8 // a rung is 1<<(rungBits+scale) bytes
	left  [rungs]uint64
	sites [1 << siteBits]site
}

func (f *forecast) tick(allocation uint32) {
	f.history, f.clock = f.history<<1|allocation, f.clock+1
}

// site returns that of the next request.
func (f *forecast) site() uint16 { return uint16(uint64(f.history) * scramble >> (64 - siteBits)) }

func (f *forecast) known(site uint16) (s site) {
	if f.lessons != nil {
		s = f.lessons.sites[site%(1<<siteBits)]
	}
	return s
}

// allocated books a large block, before its tick.
func (f *forecast) allocated(n *node) {
	f.live += n.size
	f.peak = max(f.peak, f.live)
	l := f.lessons
	if l == nil {
		return
	}
	n.site, n.birth = f.site(), birth{uint32(f.clock + 1), unitsOf(f.live)}
	s := &l.sites[n.site%(1<<siteBits)]
	s.largest = max(s.largest, unitsOf(n.size))
	for f.peak>>((rungBits+l.scale)%64) >= rungs {
		for i := range rungs / 2 {
			l.left[i] = l.left[2*i]
		}
		clear(l.left[rungs/2:])
		l.scale++
	}
}

// freed teaches a large block's site, after its tick. Mostly, neither loop runs.
func (f *forecast) freed(n *node) {
	before := f.live
	f.live -= n.size
	l := f.lessons
	if l == nil {
		return
	}
	shift := (rungBits + l.scale) % 64
	top := before >> shift
	l.left[uint64(top)%rungs] = f.clock // read only once live is below it, so no test is needed
	for i := f.live>>shift + 1; i < top; i++ {
		l.left[i] = f.clock
	}
	s := &l.sites[n.site%(1<<siteBits)]
	s.rise = max(s.rise, 1)
	born := f.clock - uint64(uint32(f.clock)-n.birth.clock)
	for i := (n.birth.live.size()+s.rise.size())>>shift + 1; i <= top || i < rungs && l.left[i] > born; i++ {
		s.rise = max(s.rise, unitsOf(i<<shift)-n.birth.live)
	}
}

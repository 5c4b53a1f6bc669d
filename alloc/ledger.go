package alloc

// gauge is one of the statistics that change on a cache hit.
type gauge int

const (
	allocations gauge = iota
	allocatedBytes
	activeBlocks
	activeBytes
	requestedBytes
	fragmentBlocks // PyTorch's inactive_split: free blocks in segments that are in use
	fragmentBytes
	gauges
)

// Each gauge is kept for each size pool, and for both together.
const (
	bothKinds = kinds
	tallies   = kinds + 1
)

type counts [gauges]int64

// ledger is one heap's part of the statistics.
//
// Peaks are over all streams, yet a hit must touch nothing shared. So each heap
// owns a share of every peak, and the shares add up to no more than the peak,
// both within each pool and over all of them.
// While every heap stays within its share, no peak can have been passed. A heap
// that overdraws has the allocator settle: add all heaps up, raise the peaks
// that were passed, and deal out the shares again.
type ledger struct {
	overdrawn int64 // negative if any room may be
	room      [tallies]counts
	added     [kinds]counts   // all increases, summed
	share     [tallies]counts // the gauge's value is share - room
}

func (l *ledger) value(k kind, g gauge) int64 { return l.share[k][g] - l.room[k][g] }

// raise returns a negative number if the heap is now over a share.
func (l *ledger) raise(k kind, g gauge, by int64) int64 {
	l.added[k][g] += by
	l.room[k][g] -= by
	l.room[bothKinds][g] -= by
	return l.room[k][g] | l.room[bothKinds][g]
}

func (l *ledger) lower(k kind, g gauge, by int64) {
	l.room[k][g] += by
	l.room[bothKinds][g] += by
}

func (l *ledger) allocate(k kind, size, requested int64) {
	l.overdrawn |= l.raise(k, allocations, 1) | l.raise(k, allocatedBytes, size) |
		l.raise(k, activeBlocks, 1) | l.raise(k, activeBytes, size) |
		l.raise(k, requestedBytes, requested)
}

func (l *ledger) requestFree(k kind, size int64) {
	l.lower(k, allocations, 1)
	l.lower(k, allocatedBytes, size)
}

func (l *ledger) completeFree(k kind, size, requested int64) {
	l.lower(k, activeBlocks, 1)
	l.lower(k, activeBytes, size)
	l.lower(k, requestedBytes, requested)
}

// fragment books one operation's net change in fragments, of either sign.
func (l *ledger) fragment(k kind, blocks, bytes int64) {
	l.added[k][fragmentBlocks] += max(blocks, 0)
	l.added[k][fragmentBytes] += max(bytes, 0)
	l.lower(k, fragmentBlocks, -blocks)
	l.lower(k, fragmentBytes, -bytes)
	own, both := &l.room[k], &l.room[bothKinds]
	l.overdrawn |= own[fragmentBlocks] | own[fragmentBytes] | both[fragmentBlocks] | both[fragmentBytes]
}

// setRoom changes a share and leaves the gauge's value as it is.
func (l *ledger) setRoom(k kind, g gauge, room int64) {
	l.share[k][g] += room - l.room[k][g]
	l.room[k][g] = room
}

// settle brings the peaks up to date. It takes every lock.
func (a *Allocator) settle() {
	a.lockAll()
	defer a.unlockAll()
	a.settleLocked()
}

// settleLocked needs every lock.
func (a *Allocator) settleLocked() {
	for _, h := range a.heaps {
		l := &h.ledger
		if l.overdrawn >= 0 {
			continue
		}
		l.overdrawn = 0
		for k := range tallies {
			for g := range gauges {
				if l.room[k][g] < 0 {
					a.deal(k, g, h)
				}
			}
		}
	}
}

// deal raises the peaks that have been passed, and shares out the room below
// them: half evenly, and the rest to the heap that ran short. It needs every lock.
func (a *Allocator) deal(k kind, g gauge, short *heap) {
	left := a.headroom(k, g)
	total := a.peaks[k][g] - left
	fair := left / int64(2*len(a.heaps))
	var leftInPool int64
	for _, p := range a.pools {
		heaps := int64(len(p.heaps))
		var room int64
		if len(p.heaps) == len(a.heaps) { // the usual case, and the sum is known
			room = p.raisePeak(k, g, total)
		} else {
			room = p.headroom(k, g)
		}
		each := min(fair, room/max(2*heaps, 1))
		for _, h := range p.heaps {
			h.ledger.setRoom(k, g, each)
		}
		if left -= each * heaps; p == short.pool {
			leftInPool = room - each*heaps
		}
	}
	short.ledger.setRoom(k, g, short.ledger.room[k][g]+min(left, leftInPool))
}

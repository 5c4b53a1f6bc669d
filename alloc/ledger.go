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
	bothPools = sizePools
	scopes    = sizePools + 1
)

type counts [gauges]int64

// ledger is one heap's part of the statistics.
//
// Peaks are over all streams, yet a hit must touch nothing shared. So each heap
// owns a share of every peak, and the shares add up to no more than the peak.
// While every heap stays within its share, no peak can have been passed. A heap
// that overdraws has the allocator settle: add all heaps up, raise the peaks
// that were passed, and deal out the shares again.
type ledger struct {
	overdrawn int64 // negative if any room may be
	room      [scopes]counts
	added     [sizePools]counts // all increases, summed
	share     [scopes]counts    // the gauge's value is share - room
}

func (l *ledger) value(scope sizePool, g gauge) int64 { return l.share[scope][g] - l.room[scope][g] }

// raise returns a negative number if the heap is now over a share.
func (l *ledger) raise(pool sizePool, g gauge, by int64) int64 {
	l.added[pool][g] += by
	l.room[pool][g] -= by
	l.room[bothPools][g] -= by
	return l.room[pool][g] | l.room[bothPools][g]
}

func (l *ledger) lower(pool sizePool, g gauge, by int64) {
	l.room[pool][g] += by
	l.room[bothPools][g] += by
}

func (l *ledger) allocate(pool sizePool, size, requested int64) {
	l.overdrawn |= l.raise(pool, allocations, 1) | l.raise(pool, allocatedBytes, size) |
		l.raise(pool, activeBlocks, 1) | l.raise(pool, activeBytes, size) |
		l.raise(pool, requestedBytes, requested)
}

func (l *ledger) requestFree(pool sizePool, size int64) {
	l.lower(pool, allocations, 1)
	l.lower(pool, allocatedBytes, size)
}

func (l *ledger) completeFree(pool sizePool, size, requested int64) {
	l.lower(pool, activeBlocks, 1)
	l.lower(pool, activeBytes, size)
	l.lower(pool, requestedBytes, requested)
}

// fragment books one operation's net change in fragments, of either sign.
func (l *ledger) fragment(pool sizePool, blocks, bytes int64) {
	l.added[pool][fragmentBlocks] += max(blocks, 0)
	l.added[pool][fragmentBytes] += max(bytes, 0)
	l.lower(pool, fragmentBlocks, -blocks)
	l.lower(pool, fragmentBytes, -bytes)
	own, both := &l.room[pool], &l.room[bothPools]
	l.overdrawn |= own[fragmentBlocks] | own[fragmentBytes] | both[fragmentBlocks] | both[fragmentBytes]
}

// setRoom changes a share and leaves the gauge's value as it is.
func (l *ledger) setRoom(scope sizePool, g gauge, room int64) {
	l.share[scope][g] += room - l.room[scope][g]
	l.room[scope][g] = room
}

// settle brings the peaks up to date. It takes every lock.
func (a *Allocator) settle() {
	a.lockAll()
	defer a.unlockAll()
	a.settleLocked()
}

// settleLocked needs every lock.
func (a *Allocator) settleLocked() {
	for _, s := range a.streams {
		l := &s.heap.ledger
		if l.overdrawn >= 0 {
			continue
		}
		l.overdrawn = 0
		for scope := range scopes {
			for g := range gauges {
				if l.room[scope][g] < 0 {
					a.deal(scope, g, l)
				}
			}
		}
	}
}

// deal raises a peak if it has been passed, and shares out the room below it:
// half evenly, and the rest to the heap that ran short. It needs every lock.
func (a *Allocator) deal(scope sizePool, g gauge, short *ledger) {
	total := a.total(scope, g)
	peak := &a.books.peaks[scope][g]
	*peak = max(*peak, total)
	room, heaps := *peak-total, int64(len(a.streams))
	each := room / (2 * heaps)
	for _, s := range a.streams {
		s.heap.ledger.setRoom(scope, g, each)
	}
	short.setRoom(scope, g, room-each*(heaps-1))
}

// total needs every lock.
func (a *Allocator) total(scope sizePool, g gauge) (sum int64) {
	for _, s := range a.streams {
		sum += s.heap.ledger.value(scope, g)
	}
	return sum
}

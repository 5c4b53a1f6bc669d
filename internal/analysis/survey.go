package analysis

import (
	"cmp"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
)

// survey sorts the reserved bytes that are not live by why a request on one stream, in one pool, cannot have them.
type survey struct {
	stream device.StreamID
	pool   timeline.Pool
	// strandsIdle counts idle memory on other streams as stranded.
	strandsIdle bool
	// passesPages makes an exception of pages, since segalloc's go to whichever stream needs them.
	passesPages bool
	// poolsReleasable says that a program can empty or pause any pool for the sake of another, as it can on segalloc.
	poolsReleasable bool
	// blamesLive says that the live blocks of other pools are the reason for the failure.
	blamesLive bool

	pools               map[timeline.Pool]bool // that have memory, and count against the limit
	reserved, allocated device.Size
	// Each byte that is not live is in one of these.
	pinned, stranded, private, idle []freeSpace
	pending                         device.Size

	blame shortage.Blame // This has the same segments, as the allocator's rule takes them.

	waiting []*timeline.Block // the blocks behind pending
	late    bool              // their frees finished only during the failed request
	largest device.Size       // free piece that the request could have had
}

// freeSpace is the free bytes of a segment.
type freeSpace struct {
	*snapshot.Segment
	free device.Size
}

func total(segments []freeSpace) (sum device.Size) {
	for _, s := range segments {
		sum += s.free
	}
	return sum
}

func (q *explainer) survey() *survey {
	s := &survey{stream: q.workingStream(), pools: map[timeline.Pool]bool{}}
	if q.request != nil {
		s.stream, s.pool = q.request.Stream, q.request.Pool
	}
	late := q.lateFrees()
	s.waiting = slices.DeleteFunc(blocksIn(q.t, q.at, snapshot.PendingFree), func(b *timeline.Block) bool { return q.bounds.pool && b.Pool != s.pool })
	segments := q.t.At(q.at)
	// Idle cache on another stream is no obstacle to a request, which has it released.
	s.strandsIdle = q.request == nil && q.showsUse()
	s.passesPages = q.from(snapshot.Segalloc)
	s.poolsReleasable = q.from(snapshot.Segalloc) && q.request != nil
	pages := q.pages()
	for i := range segments {
		seg := &segments[i]
		if seg.Paused || q.bounds.pool && timeline.PoolOf(seg) != s.pool {
			continue
		}
		var reopened device.Size
		if seg.Stream == s.stream && timeline.PoolOf(seg) == s.pool {
			reopened = q.search(seg, late, s)
		}
		s.add(seg, reopened, pages.idleIn(seg))
	}
	if !q.knowsSegments() {
		s.reserved, s.allocated, s.pending = q.Allocated+q.Pending, q.Allocated, q.Pending
		s.blame.Add(shortage.Segment{Size: s.reserved, Allocated: s.allocated, Pending: s.pending})
	}
	return s
}

// lateFrees returns the blocks whose frees the failed request itself waited for, by address.
func (q *explainer) lateFrees() (late []*timeline.Block) {
	if q.request == nil {
		return nil
	}
	for b := range q.t.Live(q.t.AttemptBefore(q.at)) {
		if b.Until <= q.at {
			late = append(late, b)
		}
	}
	slices.SortStableFunc(late, func(x, y *timeline.Block) int { return cmp.Compare(x.Addr, y.Addr) })
	return late
}

// search looks through a segment that the request could have used. It returns the bytes that would hold the request, and
// that came free only while it was being served: PyTorch does not search its cache again after it has waited for frees.
func (q *explainer) search(seg *snapshot.Segment, late []*timeline.Block, s *survey) (reopened device.Size) {
	if q.request != nil && q.recorder.Policy == torchPolicy && seg.Small != whatif.Small(q.request.Size) {
		return 0
	}
	from := func(p device.Ptr) int {
		i, _ := slices.BinarySearchFunc(late, p, func(b *timeline.Block, p device.Ptr) int { return cmp.Compare(b.Addr, p) })
		return i
	}
	for _, piece := range seg.Blocks {
		if piece.State != snapshot.Inactive {
			continue
		}
		s.largest = max(s.largest, piece.Size)
		if i, j := from(piece.Addr), from(piece.Addr.Add(piece.Size)); i < j && piece.Size >= q.request.Size {
			reopened += piece.Size
			s.waiting = append(s.waiting, late[i:j]...)
			s.late = true
		}
	}
	return reopened
}

func (s *survey) add(seg *snapshot.Segment, reopened, idle device.Size) {
	pool := timeline.PoolOf(seg)
	live, pending := seg.Bytes(snapshot.Allocated), seg.Bytes(snapshot.PendingFree)+reopened
	s.reserved += seg.Size
	s.allocated += live
	s.pending += pending
	s.pools[pool] = true
	free := freeSpace{seg, seg.Size - live - pending}
	idle = min(idle, free.free)
	if live+pending == 0 {
		idle = free.free
	}
	private := pool != s.pool && (!pool.IsDefault() || s.poolsReleasable)
	elsewhere := pool == s.pool && seg.Stream != s.stream
	s.addBlame(seg, shortage.Segment{Size: seg.Size, Allocated: live, Pending: pending, OtherPool: private}, idle)
	strands := elsewhere && s.strandsIdle && (!seg.Expandable || !s.passesPages)
	if idle > 0 && !private && !strands {
		s.idle = append(s.idle, freeSpace{seg, idle})
		free.free -= idle
	}
	switch {
	case free.free <= 0:
	case private:
		s.private = append(s.private, free)
	case live == 0 && pending > 0: // Only the pending frees keep the segment from being released.
		s.pending += free.free
	case elsewhere:
		s.stranded = append(s.stranded, free)
	default:
		s.pinned = append(s.pinned, free)
	}
}

// addBlame gives the allocator's rule a segment, of which some bytes are idle.
func (s *survey) addBlame(seg *snapshot.Segment, sum shortage.Segment, idle device.Size) {
	switch {
	case sum.OtherPool && !s.poolsReleasable: // The live blocks of a graph's pool are as much the program's as any.
		s.blame.Add(shortage.Segment{Size: sum.Allocated, Allocated: sum.Allocated})
		sum.Size -= sum.Allocated
		sum.Allocated = 0
	case !sum.OtherPool && (seg.Releasing || !seg.Private()): // The default pool releases all that it can before it fails.
		s.blame.Add(shortage.Segment{Size: idle, HeldUp: true})
		sum.Size -= idle
	}
	s.blame.Add(sum)
}

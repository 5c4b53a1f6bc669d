package analysis

import (
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// survey sorts the reserved bytes that are not live by why a request on one stream, in one pool, cannot have them.
type survey struct {
	stream device.StreamID
	pool   timeline.Pool

	pools               map[timeline.Pool]bool // that have memory, and count against the limit
	reserved, allocated device.Size
	// Each byte that is not live is in one of these.
	pinned, stranded, private, idle []share
	pending                         device.Size

	waiting []*timeline.Block // the blocks behind pending
	late    bool              // their frees finished only during the failed request
	largest device.Size       // free piece that the request could have had
}

// share is the free bytes of a segment.
type share struct {
	*snapshot.Segment
	free device.Size
}

func total(shares []share) (sum device.Size) {
	for _, s := range shares {
		sum += s.free
	}
	return sum
}

func (s *survey) waste() device.Size { return s.reserved - s.allocated }

func (q *inquiry) survey() *survey {
	s := &survey{stream: q.workingStream(), pools: map[timeline.Pool]bool{}}
	if q.request != nil {
		s.stream, s.pool = q.request.Stream, q.request.Pool
	}
	late := q.lateFrees()
	for b := range q.t.Live(q.at) {
		if b.State(q.at) == snapshot.PendingFree && (!q.bounds.pool || b.Pool == s.pool) {
			s.waiting = append(s.waiting, b)
		}
	}
	segments := q.t.At(q.at)
	for i := range segments {
		seg := &segments[i]
		if !seg.Paused && (!q.bounds.pool || timeline.PoolOf(seg) == s.pool) {
			s.add(seg, q.reopened(seg, late, s))
		}
	}
	if !q.knowsSegments() {
		s.reserved, s.allocated, s.pending = q.Allocated+q.Pending, q.Allocated, q.Pending
	}
	return s
}

// lateFrees returns the blocks whose frees the failed request itself waited for.
func (q *inquiry) lateFrees() (late []*timeline.Block) {
	if q.request == nil {
		return nil
	}
	for b := range q.t.Live(q.t.AttemptBefore(q.at)) {
		if b.Until <= q.at {
			late = append(late, b)
		}
	}
	return late
}

// reopened returns the bytes of seg that would hold the request, and that came free only while it
// was being served. PyTorch does not search its cache again after it has waited for frees.
func (q *inquiry) reopened(seg *snapshot.Segment, late []*timeline.Block, s *survey) (bytes device.Size) {
	if len(late) == 0 || seg.Stream != s.stream || timeline.PoolOf(seg) != s.pool {
		return 0
	}
	for _, piece := range seg.Blocks {
		if piece.State != snapshot.Inactive || piece.Size < q.request.Size {
			continue
		}
		inside := slices.DeleteFunc(slices.Clone(late), func(b *timeline.Block) bool {
			return b.Addr < piece.Addr || b.Addr >= piece.Addr.Add(piece.Size)
		})
		if len(inside) > 0 {
			bytes, s.waiting, s.late = bytes+piece.Size, append(s.waiting, inside...), true
		}
	}
	return bytes
}

func (s *survey) add(seg *snapshot.Segment, reopened device.Size) {
	live, pending := seg.Bytes(snapshot.Allocated), seg.Bytes(snapshot.PendingFree)+reopened
	s.reserved, s.allocated, s.pending = s.reserved+seg.Size, s.allocated+live, s.pending+pending
	s.pools[timeline.PoolOf(seg)] = true
	free := share{seg, seg.Size - live - pending}
	switch {
	case free.free <= 0:
	case timeline.PoolOf(seg) != s.pool && !timeline.PoolOf(seg).IsDefault():
		s.private = append(s.private, free)
	case live == 0 && pending > 0: // it could go, but for them
		s.pending += free.free
	case timeline.PoolOf(seg) == s.pool && seg.Stream != s.stream:
		s.stranded = append(s.stranded, free)
	case live == 0:
		s.idle = append(s.idle, free)
	default:
		s.pinned = append(s.pinned, free)
	}
	if seg.Stream == s.stream && timeline.PoolOf(seg) == s.pool {
		for _, b := range seg.Blocks {
			if b.State == snapshot.Inactive {
				s.largest = max(s.largest, b.Size)
			}
		}
	}
}

package alloc

import (
	"cmp"
	"math"
	"slices"

	"github.com/google/btree"
)

// A miss asks for the idle segments, and must not look at all the others to find
// them. So a heap notes the segments that have become idle or busy since it was last
// asked. Idle small segments can be many and stay for long, since a reclaim takes
// only as many as it needs. Those it files in trees.

// idleIndex is guarded by the heap's lock.
type idleIndex struct {
	stirred roster // with the spares, it has every segment that is idle or has spoilage
	spares  *spares
}

// mostUnfiled is how many idle segments a heap lists one by one before it files its small ones.
const mostUnfiled = 64

// stir notes that seg has become idle, has stopped being so, or has got spoilage.
func (x *idleIndex) stir(seg *segment) {
	if seg.slot == 0 {
		x.stirred.add(seg)
	}
}

// track takes in one of so many segments. It makes room for all, so that a hit allocates nothing.
func (x *idleIndex) track(seg *segment, of int) {
	x.stirred = slices.Grow(x.stirred, of-len(x.stirred))
	x.stir(seg)
}

func (x *idleIndex) untrack(seg *segment) {
	x.stirred.remove(seg)
	x.spares.remove(seg)
}

// spare is an idle small segment of the least size, as it was when it was filed.
type spare struct {
	seg    *segment
	since  epoch
	shared bool
}

// spares has the same in two orders. A nil one is empty.
type spares struct {
	byAge *btree.BTreeG[spare]
	byUse *btree.BTreeG[spare] // the shared ones last, and then by since
}

func newSpares() *spares {
	const degree = 16
	return &spares{
		btree.NewG(degree, func(x, y spare) bool { return x.seg.ID < y.seg.ID }),
		btree.NewG(degree, func(x, y spare) bool {
			if x.shared != y.shared {
				return y.shared
			}
			return x.since < y.since || x.since == y.since && x.seg.ID < y.seg.ID
		}),
	}
}

func (s *spares) add(seg *segment) {
	item := spare{seg, seg.idleSince, seg.shared}
	s.byAge.ReplaceOrInsert(item)
	s.byUse.ReplaceOrInsert(item)
}

func (s *spares) remove(seg *segment) {
	if s != nil {
		if item, ok := s.byAge.Delete(spare{seg: seg}); ok {
			s.byUse.Delete(item)
		}
	}
}

// sample returns the n newest, and how many it leaves out. It adds the last to have gone
// idle, of the shared ones and of the others, so that those left out would tell nothing new.
func (s *spares) sample(n int) (list []*segment, leftOut int) {
	if s == nil {
		return nil, 0
	}
	s.byAge.Descend(func(item spare) bool {
		list = append(list, item.seg)
		return len(list) < n
	})
	if len(list) == s.byAge.Len() {
		return list, 0
	}
	for _, shared := range []bool{true, false} {
		s.byUse.DescendLessOrEqual(spare{list[0], math.MaxUint64, shared}, func(item spare) bool {
			if !slices.Contains(list, item.seg) {
				list = append(list, item.seg)
			}
			return false
		})
	}
	return list, s.byAge.Len() - len(list)
}

// candidate is a segment that was idle when it was listed. It stays in the cache,
// and may be taken again, until retire.
type candidate struct {
	*segment
	heap          *heap // the segment's at that time
	since         epoch
	age           uint64 // searches of its pool since then
	others        int32  // small segments that were left out of the list, and that it stands for
	roomy, shared bool   // as the segment's were
}

func (c candidate) timeline() *timeline { return &c.heap.stream.timeline }

// leftOut returns how many more segments the candidates stand for.
func leftOut(candidates []candidate) (sum int) {
	for _, c := range candidates {
		sum += int(c.others)
	}
	return sum
}

// candidate needs mu.
func (h *heap) candidate(seg *segment) candidate {
	return candidate{seg, h, seg.idleSince, h.pool.searches.Load() - seg.idleAt, 0, seg.roomy, seg.shared}
}

// allSpares is the size of a sample that leaves nothing out.
const allSpares = math.MaxInt

// idleSegments appends h's to list, unless they must stay. It takes its own locks.
func (h *heap) idleSegments(list []candidate) []candidate { return h.sampleIdle(list, allSpares) }

// sampleIdle is idleSegments, but it may leave out small segments other than the n newest.
func (h *heap) sampleIdle(list []candidate, n int) []candidate {
	h.mu.Lock()
	defer h.unlock()
	if h.pool.anchored() {
		return list
	}
	x := &h.idle
	file := n != allSpares && len(x.stirred) > mostUnfiled
	for i := len(x.stirred) - 1; i >= 0; i-- { // a removal moves the last one
		seg := x.stirred[i]
		if seg.spoilage > 0 {
			h.condemn(seg)
		}
		x.spares.remove(seg)
		switch idle := seg.idle(); {
		case idle && file && seg.kind == small && seg.Size == segmentUnit:
			if x.spares == nil {
				x.spares = newSpares()
			}
			x.spares.add(seg)
			x.stirred.remove(seg)
		case idle:
			list = append(slices.Grow(list, i+1), h.candidate(seg))
		case seg.spoilage == 0:
			x.stirred.remove(seg)
		}
	}
	sample, leftOut := x.spares.sample(n)
	for _, seg := range sample {
		list = append(list, h.candidate(seg))
	}
	if leftOut > 0 {
		list[len(list)-1].others = int32(leftOut)
	}
	return list
}

// mayHaveIdle needs mu.
func (h *heap) mayHaveIdle() bool {
	return len(h.idle.stirred) > 0 || h.idle.spares != nil && h.idle.spares.byAge.Len() > 0
}

// listIdle lists the idle segments of the chosen pools, in no particular order. It takes its own locks.
func (a *Allocator) listIdle(chosen poolFilter) (list []candidate) {
	for _, h := range a.allHeaps(chosen) {
		list = h.idleSegments(list)
	}
	return list
}

// idleSegments is listIdle, largest first, then oldest.
func (a *Allocator) idleSegments(chosen poolFilter) []candidate {
	return largestFirst(a.listIdle(chosen))
}

// idleSegments is [Allocator.idleSegments] for s alone, in the pools that yield.
func (s *Stream) idleSegments() (list []candidate) {
	for _, h := range s.heap.alloc.allHeaps((*Pool).yields) {
		if h.stream == s {
			list = h.idleSegments(list)
		}
	}
	return largestFirst(list)
}

func largestFirst(list []candidate) []candidate {
	slices.SortFunc(list, func(x, y candidate) int { return cmp.Or(cmp.Compare(y.Size, x.Size), cmp.Compare(x.ID, y.ID)) })
	return list
}

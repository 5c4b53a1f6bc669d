// Package whatif replays a device's trace under other settings and limits, on a simulated device.
//
// PyTorch's default allocator is replayed by the torch policy, and its expandable segments
// by a model in this package, since segalloc's pages follow other rules.
package whatif

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// mostCaches is far above any real program. Each stream has one in each pool that it uses, and each costs the allocator time.
const mostCaches = 1024

// Why a trace cannot be replayed.
var (
	errTooMany  = fmt.Errorf("the trace has more than %d streams and pools", mostCaches)
	errTooLarge = errors.New("the trace holds more than any device")
)

// Plan says which part of a trace to replay, and what else is known of the run.
type Plan struct {
	// End is the moment at which the replay stops.
	End timeline.Moment
	// Request, if not nil, is made there.
	Request *Request
	// Pools is those of a segalloc run, the default pool first. One with no Policy takes the setup's.
	Pools []snapshot.Pool
	// Limit is the one that the recording ran under, and 0 if it is not known.
	Limit device.Size
	// ReleasesUnasked says that the recorded allocator gave segments back even when it was under its limit.
	ReleasesUnasked bool
	// Retries is the recording's. The flushes that they made were not the program's doing.
	Retries []timeline.Retry
	// Whole says that the program cannot have segalloc's pages, whatever its settings.
	Whole bool
	// Capacity is that of the recorded device, or 0 if it is not known.
	Capacity device.Size
	// Resume starts the replay of a trace that begins mid-run with the blocks where they were.
	// Otherwise they are packed together.
	Resume bool
}

// Request is an allocation that is not in the trace.
type Request struct {
	Size   device.Size
	Stream device.StreamID
	Pool   timeline.Pool
	// KeptCache says that the allocator did not release its idle segments for the request, which was for a private pool.
	KeptCache bool
}

type kind uint8

// At one moment, operations run in this order.
const (
	opFree  kind = iota
	opDefer      // the block is freed, but waits for a stream; a shortage ends the wait
	opEmpty
	opHold            // memory that is not replayed changes by size
	opHoldBesideCache // the same, and no cache is released to make room
	opRoom            // the limit changes by size
	opAlloc
)

type op struct {
	size      device.Size
	at        timeline.Moment
	slot      int32
	pool      int32
	stream    uint16
	kind      kind
	capturing bool
}

// Script is the calls that a program made. It can be run many times, side by side.
type Script struct {
	// Peak is the most that is live at once, the request and the fixed pools included. No run needs less.
	Peak device.Size
	// Fixed lists the pools that are not replayed, and hold what they held in the recording:
	// PyTorch's private pools, whose cache no setting releases, and those that were paused.
	Fixed []timeline.Pool

	start, ops []op        // start leads to the state in which the trace began, and has no limit
	extra      device.Size // room above the limit, at first
	slots      int
	whole      bool
	capacity   device.Size
	fixed      map[timeline.Pool]bool
	streams    map[device.StreamID]uint16
	pools      []snapshot.Pool // the default pool first
	poolIndex  map[string]int32
	caches     map[[2]int32]bool
}

// NewScript returns the calls in t, or else says why they cannot be replayed.
func NewScript(t *timeline.Timeline, p Plan) (*Script, error) {
	s := &Script{
		whole: p.Whole, capacity: p.Capacity, fixed: fixedPools(t), streams: map[device.StreamID]uint16{0: 0},
		pools: []snapshot.Pool{{}}, poolIndex: map[string]int32{"": 0}, caches: map[[2]int32]bool{},
	}
	s.Fixed = slices.SortedFunc(maps.Keys(s.fixed), func(x, y timeline.Pool) int { return cmp.Compare(x.String(), y.String()) })
	var placed map[device.Ptr]int32
	if p.Resume {
		placed = s.resume(t)
	}
	last := p.End
	if p.Request != nil {
		last = t.AttemptBefore(p.End) // what the allocator did for the request is not the program's doing
	}
	for i := range t.Blocks {
		b := &t.Blocks[i]
		if b.From > last || b.From == b.Until || s.fixed[b.Pool] {
			continue
		}
		slot, ok := placed[b.Addr]
		delete(placed, b.Addr)
		if !ok || b.From > 0 {
			s.ops = append(s.ops, s.allocation(b.From, Request{Size: b.Requested, Stream: b.Stream, Pool: b.Pool}))
			slot = int32(s.slots - 1)
		}
		if b.Until <= p.End && (b.Until > b.Freed+1 || b.Until > last) {
			s.ops = append(s.ops, op{kind: opDefer, at: min(max(b.Freed, b.From+1), last+1), slot: slot})
		}
		if b.Until <= last {
			s.ops = append(s.ops, op{kind: opFree, at: b.Until, slot: slot})
		}
	}
	s.holdFixed(t, last)
	s.addRoom(t, p)
	s.addEmptyings(t, last, p)
	switch r := p.Request; {
	case r == nil:
	case r.KeptCache, s.fixed[r.Pool]:
		s.ops = append(s.ops, op{kind: opHold, at: last + 1, size: SegmentFor(r.Size)})
	default:
		s.ops = append(s.ops, s.allocation(last+1, *r))
	}
	if len(s.caches) > mostCaches {
		return nil, errTooMany
	}
	if max(slices.Max(t.Active), slices.Max(t.Reserved)) > capacity/4 {
		return nil, errTooLarge
	}
	for i, known := range p.Pools {
		if j := s.poolIndex[known.Name]; i == 0 {
			s.pools[0].Limit = known.Limit
		} else if j > 0 {
			s.pools[j] = known
		}
	}
	slices.SortStableFunc(s.ops, func(x, y op) int { return cmp.Or(cmp.Compare(x.at, y.at), cmp.Compare(x.kind, y.kind)) })
	if p.Request != nil && p.Request.KeptCache {
		s.keepCache(p.Request.Stream != 0) // The default stream cannot be captured.
	}
	s.findPeak()
	return s, nil
}

// keepCache has no cache released for the private pool's last segments, which no other allocation followed.
func (s *Script) keepCache(capturing bool) {
	for i := len(s.ops) - 1; i >= 0 && s.ops[i].kind != opAlloc; i-- {
		if o := &s.ops[i]; o.kind == opHold && o.size > 0 {
			o.kind = opHoldBesideCache
			o.capturing = capturing
		}
	}
}

// allocation returns the call for a request, in a new slot.
func (s *Script) allocation(at timeline.Moment, r Request) op {
	stream, ok := s.streams[r.Stream]
	if !ok {
		stream = uint16(len(s.streams))
		s.streams[r.Stream] = stream
	}
	pool, ok := s.poolIndex[r.Pool.Name]
	if !ok {
		pool, s.pools = int32(len(s.pools)), append(s.pools, snapshot.Pool{Name: r.Pool.Name})
		s.poolIndex[r.Pool.Name] = pool
	}
	s.caches[[2]int32{pool, int32(stream)}] = true
	s.slots++
	return op{kind: opAlloc, at: at, slot: int32(s.slots - 1), size: min(r.Size, capacity), stream: stream, pool: pool}
}

func (s *Script) holdFixed(t *timeline.Timeline, last timeline.Moment) {
	for i := range t.Spans {
		if span := &t.Spans[i]; span.From <= last && s.fixed[timeline.PoolOf(&span.Segment)] {
			s.ops = append(s.ops, op{kind: opHold, at: span.From, size: span.Size})
			if span.Until <= last {
				s.ops = append(s.ops, op{kind: opHold, at: span.Until, size: -span.Size})
			}
		}
	}
}

// addEmptyings empties the cache where the program did, up to the last moment.
func (s *Script) addEmptyings(t *timeline.Timeline, last timeline.Moment, p Plan) {
	retried := map[int]bool{}
	for _, r := range p.Retries {
		retried[r.First] = true
	}
	needed := func(first, next int) bool {
		return p.ReleasesUnasked || retried[first] || p.Limit > 0 && t.Reserved[first]+t.Events[next].Size > p.Limit
	}
	for _, i := range timeline.Emptyings(t.Source, t.Events, needed) {
		if m := timeline.Moment(i + 1); m <= last {
			s.ops = append(s.ops, op{kind: opEmpty, at: m})
		}
	}
}

// addRoom allows for a limit that fell during the run, as when another process takes memory.
func (s *Script) addRoom(t *timeline.Timeline, p Plan) {
	reserved := t.Reserved[:p.End+1]
	extra := slices.Max(reserved) - p.Limit
	if p.Limit == 0 || extra <= 0 {
		return
	}
	until := len(reserved)
	for reserved[until-1] <= p.Limit {
		until--
	}
	s.extra = extra
	s.ops = append(s.ops, op{kind: opRoom, at: timeline.Moment(until), size: -extra})
}

// findPeak leaves out frees that wait, since a shortage ends their wait, and the extra room.
func (s *Script) findPeak() {
	sizes := make([]device.Size, s.slots)
	live := -s.extra
	for i, o := range slices.Concat(s.start, s.ops) {
		switch o.kind {
		case opAlloc:
			live, sizes[o.slot] = live+o.size, o.size
		case opFree, opDefer:
			live, sizes[o.slot] = live-sizes[o.slot], 0
		case opHold, opHoldBesideCache:
			live += o.size
		case opRoom:
			live -= o.size
		case opEmpty:
		}
		if i >= len(s.start)-1 {
			s.Peak = max(s.Peak, live)
		}
	}
}

// fixedPools returns PyTorch's private pools, and any pool that had blocks without memory, which means that it was paused.
func fixedPools(t *timeline.Timeline) map[timeline.Pool]bool {
	fixed := map[timeline.Pool]bool{}
	type change struct {
		at   timeline.Moment
		size device.Size
	}
	freeBytes := map[timeline.Pool][]change{}
	for i := range t.Spans {
		span := &t.Spans[i]
		if pool := timeline.PoolOf(&span.Segment); pool.Name != "" {
			freeBytes[pool] = append(freeBytes[pool], change{span.From, span.Size}, change{span.Until, -span.Size})
		} else if !pool.IsDefault() {
			fixed[pool] = true
		}
	}
	for i := range t.Blocks {
		if b := &t.Blocks[i]; b.Pool.Name != "" {
			freeBytes[b.Pool] = append(freeBytes[b.Pool], change{b.From, -b.Requested}, change{b.Until, b.Requested})
		}
	}
	for pool, changes := range freeBytes {
		slices.SortFunc(changes, func(x, y change) int { return cmp.Or(cmp.Compare(x.at, y.at), cmp.Compare(y.size, x.size)) })
		var sum device.Size
		for _, c := range changes {
			sum += c.size
			if sum < 0 {
				fixed[pool] = true
			}
		}
	}
	return fixed
}

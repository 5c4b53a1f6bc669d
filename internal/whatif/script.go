// Package whatif replays a device's trace under other settings and limits, on a simulated device.
//
// PyTorch's default allocator is replayed by the torch policy, and its expandable segments
// by a model in this package, since segalloc has nothing like them.
package whatif

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// mostStreams is far above any real program. Each costs the allocator time.
const mostStreams = 4096

// ErrTooManyStreams means that a trace cannot be replayed.
var ErrTooManyStreams = fmt.Errorf("the trace has more than %d streams", mostStreams)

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
	// Thrifty says that the recorded allocator gave segments back even when it was under its limit.
	Thrifty bool
}

// Request is an allocation that is not in the trace.
type Request struct {
	Size   device.Size
	Stream device.StreamID
	Pool   timeline.Pool
}

type kind uint8

// At one moment, operations run in this order.
const (
	opFree  kind = iota
	opDefer      // the block is freed, but waits for a stream; a shortage ends the wait
	opEmpty
	opHold // memory that is not replayed changes by size
	opRoom // the limit changes by size
	opAlloc
)

type op struct {
	size   device.Size
	at     timeline.Moment
	slot   int32
	pool   int32
	stream uint16
	kind   kind
}

// Script is the calls that a program made. It can be run many times, side by side.
type Script struct {
	// Peak is the most that is live at once, the request and the fixed pools included. No run needs less.
	Peak device.Size
	// Fixed lists the pools that are not replayed, and hold what they held in the recording:
	// PyTorch's private pools, whose cache no setting releases, and those that were paused.
	Fixed []timeline.Pool

	ops     []op
	slots   int
	streams map[device.StreamID]uint16
	pools   []snapshot.Pool // the default pool first
}

// NewScript returns the calls in t. The blocks that were live when the trace began are allocated first.
func NewScript(t *timeline.Timeline, p Plan) (*Script, error) {
	s := &Script{streams: map[device.StreamID]uint16{0: 0}, pools: []snapshot.Pool{{}}, Fixed: fixedPools(t)}
	if len(p.Pools) > 0 {
		s.pools[0].Limit = p.Pools[0].Limit
	}
	last := p.End
	if p.Request != nil {
		last = t.AttemptBefore(p.End) // what the allocator did for the request is not the program's doing
	}
	for i := range t.Blocks {
		b := &t.Blocks[i]
		if b.From > last || slices.Contains(s.Fixed, b.Pool) {
			continue
		}
		slot := s.allocate(b.From, Request{b.Requested, b.Stream, b.Pool}, p.Pools)
		if b.Until <= p.End && (b.Until > b.Freed+1 || b.Until > last) {
			s.ops = append(s.ops, op{kind: opDefer, at: min(max(b.Freed, b.From+1), last+1), slot: slot})
		}
		if b.Until <= last {
			s.ops = append(s.ops, op{kind: opFree, at: b.Until, slot: slot, size: b.Requested})
		}
	}
	s.holdFixed(t, last)
	s.addRoom(t, p)
	for _, m := range emptyings(t, last, p) {
		s.ops = append(s.ops, op{kind: opEmpty, at: m})
	}
	if r := p.Request; r != nil && slices.Contains(s.Fixed, r.Pool) {
		s.ops = append(s.ops, op{kind: opHold, at: last + 1, size: SegmentFor(r.Size)})
	} else if r != nil {
		s.allocate(last+1, *r, p.Pools)
	}
	if len(s.streams) > mostStreams {
		return nil, ErrTooManyStreams
	}
	slices.SortStableFunc(s.ops, func(x, y op) int { return cmp.Or(cmp.Compare(x.at, y.at), cmp.Compare(x.kind, y.kind)) })
	s.findPeak()
	return s, nil
}

func (s *Script) allocate(at timeline.Moment, r Request, known []snapshot.Pool) (slot int32) {
	stream, ok := s.streams[r.Stream]
	if !ok {
		stream = uint16(len(s.streams))
		s.streams[r.Stream] = stream
	}
	named := func(p snapshot.Pool) bool { return p.Name == r.Pool.Name }
	pool := slices.IndexFunc(s.pools, named)
	if pool < 0 {
		pool, s.pools = len(s.pools), append(s.pools, snapshot.Pool{Name: r.Pool.Name})
		if i := slices.IndexFunc(known, named); i >= 0 {
			s.pools[pool] = known[i]
		}
	}
	slot = int32(s.slots)
	s.slots++
	s.ops = append(s.ops, op{kind: opAlloc, at: at, slot: slot, size: r.Size, stream: stream, pool: int32(pool)})
	return slot
}

func (s *Script) holdFixed(t *timeline.Timeline, last timeline.Moment) {
	for i := range t.Spans {
		if span := &t.Spans[i]; span.From <= last && slices.Contains(s.Fixed, timeline.PoolOf(&span.Segment)) {
			s.ops = append(s.ops, op{kind: opHold, at: span.From, size: span.Size})
			if span.Until <= last {
				s.ops = append(s.ops, op{kind: opHold, at: span.Until, size: -span.Size})
			}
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
	s.ops = append(s.ops, op{kind: opRoom, at: -1, size: extra}, op{kind: opRoom, at: timeline.Moment(until), size: -extra})
}

// findPeak leaves out frees that wait, since a shortage ends their wait, and the extra room.
func (s *Script) findPeak() {
	sizes := make([]device.Size, s.slots)
	var live device.Size
	for _, o := range s.ops {
		switch o.kind {
		case opAlloc:
			live, sizes[o.slot] = live+o.size, o.size
			s.Peak = max(s.Peak, live)
		case opFree, opDefer:
			live, sizes[o.slot] = live-sizes[o.slot], 0
		case opHold:
			live += o.size
			s.Peak = max(s.Peak, live)
		case opRoom:
			live -= o.size
		case opEmpty:
		}
	}
}

// fixedPools returns PyTorch's private pools, and any pool that had blocks without memory, which means that it was paused.
func fixedPools(t *timeline.Timeline) (fixed []timeline.Pool) {
	type change struct {
		at   timeline.Moment
		size device.Size
	}
	spare := map[timeline.Pool][]change{}
	for i := range t.Spans {
		span := &t.Spans[i]
		if pool := timeline.PoolOf(&span.Segment); pool.Name != "" {
			spare[pool] = append(spare[pool], change{span.From, span.Size}, change{span.Until, -span.Size})
		} else if !pool.IsDefault() && !slices.Contains(fixed, pool) {
			fixed = append(fixed, pool)
		}
	}
	for i := range t.Blocks {
		if b := &t.Blocks[i]; b.Pool.Name != "" {
			spare[b.Pool] = append(spare[b.Pool], change{b.From, -b.Requested}, change{b.Until, b.Requested})
		}
	}
	for pool, changes := range spare {
		slices.SortFunc(changes, func(x, y change) int { return cmp.Or(cmp.Compare(x.at, y.at), cmp.Compare(y.size, x.size)) })
		var sum device.Size
		if slices.ContainsFunc(changes, func(c change) bool { sum += c.size; return sum < 0 }) {
			fixed = append(fixed, pool)
		}
	}
	slices.SortFunc(fixed, func(x, y timeline.Pool) int { return cmp.Compare(x.String(), y.String()) })
	return fixed
}

package analysis

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/shortage"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/internal/whatif"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

const (
	mostDetails    = 6  // lines of a finding
	mostCulprits   = 32 // blocks of a finding
	mostPerSegment = 4  // of those, from one segment
)

func (q *explainer) full(s *survey) Finding {
	at := q.at
	f := Finding{Cause: Full, Bytes: s.allocated}
	switch limit := q.bounds.low; {
	case q.request == nil:
		at, f.Bytes = q.t.Peak, q.mostLive()
		f.Message = fmt.Sprintf("Live blocks alone reach %v, which is %v more than the limit.", f.Bytes, f.Bytes-q.Limit)
	case q.bounds.high == 0:
		f.Message = fmt.Sprintf("With the request, live blocks would have come to %v, more than ever before.", f.Bytes+q.request.Size)
	case q.mayNotBeFull(s):
		f.Message = fmt.Sprintf("Live blocks and the request come to %v. If the limit was under that, no placement would have fitted them.", f.Bytes+q.request.Size)
	case f.Bytes+q.request.Size > limit:
		f.Message = fmt.Sprintf("Live blocks hold %v, and with the request would pass the limit by %s, however they were placed.",
			f.Bytes, q.upTo(f.Bytes+q.request.Size-limit))
	default:
		f.Message = fmt.Sprintf("Live blocks hold %v, and with the request would leave only %v of the limit.", f.Bytes, limit-f.Bytes-q.request.Size)
	}
	f.Details = q.bySite(slices.DeleteFunc(blocksIn(q.t, at, snapshot.Allocated), func(b *timeline.Block) bool {
		return len(s.pools) > 0 && !s.pools[b.Pool]
	}))
	return f
}

// upTo words an excess over the lowest limit that the run may have had.
func (q *explainer) upTo(excess device.Size) string {
	if q.bounds.low < q.bounds.high {
		return "up to " + excess.String()
	}
	return excess.String()
}

func (q *explainer) pinned(s *survey) Finding {
	f := Finding{Cause: Pinned, Bytes: total(s.pinned), Blocks: pinning(s.pinned)}
	var blocks int
	var live device.Size
	for _, seg := range s.pinned {
		for _, b := range seg.Blocks {
			if b.State == snapshot.Allocated {
				blocks, live = blocks+1, live+b.Size
			}
		}
	}
	f.Message = fmt.Sprintf("%v is free in %s that cannot be given back, because of %s (%v) in %s.",
		f.Bytes, textfmt.Count(len(s.pinned), "segment"), textfmt.Count(blocks, "live block"), live, oneOrMore(len(s.pinned), "it", "them"))
	if s.largest > 0 {
		f.Message += fmt.Sprintf(" The largest free piece is %v.", s.largest)
	}
	switch {
	case q.request == nil:
	case q.recorder.Policy == torchPolicy && whatif.Small(q.request.Size):
		f.Message += " A request of up to 1 MiB can use only the small segments, of 2 MiB."
	case s.largest >= q.request.Size && q.recorder.Tuning.Has(whatif.KeyMaxSplit):
		f.Message += " It is large enough, but max_split_size_mb keeps it for requests of its own size."
	}
	f.Details = describeCulprits(f.Blocks)
	return f
}

func oneOrMore(n int, one, more string) string {
	if n == 1 {
		return one
	}
	return more
}

// pinning names the live blocks that are no more than three times the free space
// in their segments, from the segments with the most of it. No one block holds an expandable segment.
func pinning(segments []freeSpace) (named []Culprit) {
	for _, seg := range slices.SortedStableFunc(slices.Values(segments), func(x, y freeSpace) int { return cmp.Compare(y.free, x.free) }) {
		most := min(len(named)+mostPerSegment, mostCulprits)
		for _, b := range seg.Blocks {
			if b.State == snapshot.Allocated && !seg.Expandable && b.Size/3 <= seg.free && len(named) < most {
				named = append(named, Culprit{b.Addr, b.Size, seg.Addr, seg.Size, siteAndCaller(b.Stack, b.Label)})
			}
		}
	}
	return named
}

func describeCulprits(blocks []Culprit) (lines []string) {
	for _, b := range blocks[:min(len(blocks), mostDetails)] {
		lines = append(lines, fmt.Sprintf("%v at %v pins a segment of %v%s", b.Size, b.Addr, b.SegmentSize, comingFrom(b.Site)))
	}
	if len(blocks) > mostDetails {
		lines = append(lines, "and more, in segments that have no more free space than these")
	}
	return lines
}

// siteAndCaller names two of the user's frames, since the first is often a helper that makes every block.
func siteAndCaller(s *trace.Stack, label string) string {
	name := site.Name(s, label)
	if i := site.Index(s); i >= 0 {
		if callers := site.Skip(nil).Callers(s, i); len(callers) > 0 {
			name += " in " + site.Describe(callers[0])
		}
	}
	return name
}

func comingFrom(site string) string {
	if site == "" {
		return ""
	}
	return ", from " + site
}

func (q *explainer) stranded(s *survey) Finding {
	f := Finding{Cause: Stranded, Bytes: total(s.stranded), Blocks: pinning(s.stranded)}
	streams := tally(s.stranded, func(seg freeSpace) (device.StreamID, device.Size) { return seg.Stream, seg.free })
	f.Message = fmt.Sprintf("%v is cached on %s. Cache serves only its own stream, and the work is on stream %#x.",
		f.Bytes, textfmt.Count(len(streams), "other stream"), s.stream)
	if len(f.Blocks) > 0 && q.request != nil {
		f.Message += " Live blocks keep it from being given back."
	}
	f.Details = append(detail(streams, func(g group[device.StreamID]) string {
		return fmt.Sprintf("%v in %s of stream %#x", g.bytes, textfmt.Count(g.count, "segment"), g.key)
	}), describeCulprits(f.Blocks)...)
	return f
}

func (q *explainer) pendingFrees(s *survey) Finding {
	f := Finding{Cause: PendingFrees, Bytes: s.pending, Details: q.bySite(s.waiting)}
	f.Message = fmt.Sprintf("%v is held up by %s that the program has freed, but that other streams may still use.",
		f.Bytes, textfmt.Count(max(len(s.waiting), 1), "block"))
	if s.late {
		f.Message += " The allocator waited, but did not search its cache again: the same request would have succeeded a moment later."
	}
	return f
}

func (q *explainer) privatePools(s *survey) Finding {
	f := Finding{Cause: PrivatePools, Bytes: total(s.private)}
	pools := tally(s.private, func(seg freeSpace) (timeline.Pool, device.Size) { return timeline.PoolOf(seg.Segment), seg.free })
	kind := "private pool"
	if !s.pool.IsDefault() {
		kind = "other pool"
	}
	f.Message = fmt.Sprintf("%v is cached in %s, which the rest of the program cannot use.", f.Bytes, textfmt.Count(len(pools), kind))
	if s.blamesLive {
		f.Bytes += s.blame.Elsewhere
		f.Message = fmt.Sprintf("Other pools hold %v, of which %v is in live blocks.", f.Bytes, s.blame.Elsewhere)
	}
	f.Details = detail(pools, func(g group[timeline.Pool]) string {
		return fmt.Sprintf("%v in %s of %v", g.bytes, textfmt.Count(g.count, "segment"), g.key)
	})
	return f
}

func (q *explainer) idle(s *survey) Finding {
	f := Finding{Cause: Idle, Bytes: total(s.idle)}
	where := textfmt.Count(len(s.idle), "segment")
	switch paged := slices.DeleteFunc(slices.Clone(s.idle), func(seg freeSpace) bool { return !seg.Expandable }); {
	case q.recorder.Tuning.Expandable() || len(paged) == len(s.idle):
		where = "pages"
	case len(paged) > 0:
		where = "pages and segments"
	}
	f.Message = fmt.Sprintf("%v is in %s with no live block", f.Bytes, where)
	switch {
	case q.request == nil:
		f.Message += ", even when the most is in use. The allocator would give it back before it failed, but until then nothing else can have it."
		if q.midRun() {
			f.Message += " Work from before the trace may have needed it."
		}
	case q.supposed(): // The allocator would have released it before the request failed.
		return Finding{}
	case q.from(snapshot.Segalloc):
		f.Message += ". It was not given back, as happens during a capture, in a pool that keeps its segments, or while a stream or a communicator is stuck."
	case q.request.Stream == 0:
		f.Message += ". PyTorch gives nothing back for a request to a private pool. The default stream cannot be captured, so that pool was a MemPool."
	default:
		f.Message += ". PyTorch gives nothing back for a request to a private pool, which may be a MemPool or that of a graph being captured."
	}
	return f
}

// outside needs the device's size, or else that the allocator once had more than it could get now.
func (q *explainer) outside() Finding {
	f := Finding{Cause: Outside}
	if q.bounds.cap || q.bounds.high == 0 {
		return f
	}
	had := q.Reserved + q.Failure.DeviceFree
	if taken := q.own.Capacity - had; q.own.Capacity > 0 && shortage.BeyondContext(taken, q.own.Capacity) > 0 {
		f.Bytes = shortage.BeyondContext(taken, q.own.Capacity)
		f.Message = fmt.Sprintf("%v of the device's %v is in use outside this allocator, by other processes or by libraries in this one. That is %v more than a process needs for itself.",
			taken, q.own.Capacity, f.Bytes)
	} else if most := slices.Max(q.t.Reserved[:q.at+1]); most > had+driverSlack {
		f.Bytes = most - had
		f.Message = fmt.Sprintf("The allocator once had %v, and could now get only %v. Other processes, or libraries in this one, have taken %v since.", most, had, f.Bytes)
	}
	return f
}

// group is some things that share a key.
type group[K comparable] struct {
	key   K
	count int
	bytes device.Size
}

// tally groups items by key, with the most bytes first.
func tally[T any, K comparable](items []T, of func(T) (K, device.Size)) (groups []group[K]) {
	index := map[K]int{}
	for _, item := range items {
		key, size := of(item)
		i, ok := index[key]
		if !ok {
			i = len(groups)
			index[key] = i
			groups = append(groups, group[K]{key: key})
		}
		groups[i].count++
		groups[i].bytes += size
	}
	slices.SortStableFunc(groups, func(x, y group[K]) int { return cmp.Compare(y.bytes, x.bytes) })
	return groups
}

// detail words the first groups, and sums the rest.
func detail[K comparable](groups []group[K], line func(group[K]) string) (lines []string) {
	var rest device.Size
	for i, g := range groups {
		if i < mostDetails-1 || len(groups) == mostDetails {
			lines = append(lines, line(g))
		} else {
			rest += g.bytes
		}
	}
	if more := len(groups) - len(lines); more > 0 {
		lines = append(lines, fmt.Sprintf("%v in %d more", rest, more))
	}
	return lines
}

// origin is where a block comes from.
type origin struct {
	stack *trace.Stack
	label string
}

// bySite says who allocated the blocks. If the file has no stacks, those without a label go by size.
func (q *explainer) bySite(blocks []*timeline.Block) []string {
	names := map[origin]string{}
	if q.t.HasStacks() {
		names[origin{}] = " with no stack"
	}
	sites := tally(blocks, func(b *timeline.Block) (string, device.Size) {
		o := origin{b.Stack, b.Label}
		if _, ok := names[o]; !ok && o == (origin{}) {
			return " of " + b.Size.String(), b.Size
		} else if !ok {
			names[o] = comingFrom(site.Name(b.Stack, b.Label))
		}
		return names[o], b.Size
	})
	return detail(sites, func(g group[string]) string {
		return fmt.Sprintf("%v in %s%s", g.bytes, textfmt.Count(g.count, "block"), g.key)
	})
}

package analysis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// StatsOptions has the fields of its public namesake, which documents them.
type StatsOptions struct {
	Device *int
}

// Summary is how much memory a snapshot has, and where. Its totals are those of its Devices.
type Summary struct {
	Usage
	Events   int    `json:"events"`
	Dropped  uint64 `json:"dropped_events"`
	Failures int    `json:"failures"`
	// Source is "pytorch", "segalloc" or "rmm".
	Source   string          `json:"source"`
	Settings string          `json:"settings"`
	Devices  []DeviceSummary `json:"devices"`
	// Host is the pinned host memory, and nil if there is none.
	Host  *Usage   `json:"host,omitempty"`
	Notes []string `json:"notes"`
}

// Usage is the memory of some segments. Unless some are paused, Reserved is the sum of Allocated, Pending and Cached.
type Usage struct {
	Segments  int         `json:"segments"`
	Reserved  device.Size `json:"reserved_bytes"`
	Allocated device.Size `json:"allocated_bytes"`
	Blocks    int         `json:"allocated_blocks"`
	// Rounding is the part of Allocated that was not asked for.
	Rounding device.Size `json:"rounding_bytes"`
	Pending  device.Size `json:"pending_bytes"`
	Cached   device.Size `json:"cached_bytes"`
	// Idle is the part of Cached that is in wholly free segments.
	Idle        device.Size `json:"idle_bytes"`
	LargestFree device.Size `json:"largest_free_bytes"`
	// Paused is in segments that have given their memory back. As in the allocator's own
	// statistics, they are not among Segments or Reserved, and their live blocks count as before.
	Paused device.Size `json:"paused_bytes"`
}

// DeviceSummary is one device's part of a [Summary]. Only this module's snapshots have its Backend, Name, Capacity and Limit.
type DeviceSummary struct {
	Device   int         `json:"device"`
	Backend  string      `json:"backend,omitempty"`
	Name     string      `json:"name,omitempty"`
	Capacity device.Size `json:"capacity_bytes,omitempty"`
	Limit    device.Size `json:"limit_bytes,omitempty"`
	Usage
	// The peaks are 0 where the file cannot tell them.
	PeakAllocated device.Size `json:"peak_allocated_bytes,omitempty"`
	PeakReserved  device.Size `json:"peak_reserved_bytes,omitempty"`
	// TraceEnd is the bytes allocated when the trace ends, of a device that has no segments to say so.
	TraceEnd device.Size `json:"trace_end_allocated_bytes,omitempty"`

	Events   int            `json:"events"`
	Actions  map[string]int `json:"events_by_action"`
	Dropped  uint64         `json:"dropped_events"`
	Failures int            `json:"failures"`

	// Small is the segments that serve requests of up to 1 MiB, and Large the others.
	Small         Usage           `json:"small"`
	Large         Usage           `json:"large"`
	Pools         []PoolSummary   `json:"pools"`   // the default pool first
	Streams       []StreamSummary `json:"streams"` // over all pools, the most reserved first
	Registrations []Registration  `json:"registrations"`
}

// MostLive returns the peak of allocated bytes. Without a trace it returns what the snapshot holds, which the peak may have passed.
func MostLive(d *DeviceSummary) device.Size { return max(d.PeakAllocated, d.Allocated) }

// PoolSummary is one pool's part of a device.
type PoolSummary struct {
	// Name is "default", the name that the pool was given, or else PyTorch's ID, as in "(1, 0)".
	Name    string      `json:"name"`
	Private bool        `json:"private"`
	Policy  string      `json:"policy,omitempty"`
	Limit   device.Size `json:"limit_bytes,omitempty"`
	Usage
	Streams []StreamSummary `json:"streams"` // the most reserved first
}

// StreamSummary is the segments that belong to one stream.
type StreamSummary struct {
	Stream device.StreamID `json:"stream"`
	Usage
}

// Registration is the segments that one communicator holds.
type Registration struct {
	Communicator string      `json:"communicator"`
	Segments     int         `json:"segments"`
	Bytes        device.Size `json:"bytes"`
}

// Stats sums a snapshot up by device, pool and stream.
func Stats(snap *snapshot.Snapshot, o StatsOptions) (*Summary, error) {
	return NewRecording(snap).Stats(o)
}

// Stats is the package's [Stats].
func (rec *Recording) Stats(o StatsOptions) (*Summary, error) {
	snap := rec.snap
	if err := checkDevice(snap, o.Device); err != nil {
		return nil, err
	}
	s := &Summary{Source: snap.Source.String(), Settings: snap.Settings, Devices: []DeviceSummary{}, Notes: []string{}}
	traced := false
	timelines := rec.timelinesOf(o.Device)
	for _, t := range timelines {
		d := summarizeDevice(snap, t)
		s.add(d.Usage)
		s.Events += d.Events
		s.Dropped += d.Dropped
		s.Failures += d.Failures
		s.Devices = append(s.Devices, d)
		traced = traced || t.HasTrace()
		for _, note := range t.Notes {
			if len(timelines) > 1 {
				note = fmt.Sprintf("on device %d, %s", t.Device, note)
			}
			s.Notes = append(s.Notes, note)
		}
	}
	if len(snap.HostSegments) > 0 {
		s.Host = &Usage{}
		for i := range snap.HostSegments {
			s.Host.add(usageOf(&snap.HostSegments[i]))
		}
	}
	if !traced {
		s.Notes = append(s.Notes, "there is no trace of allocations, so the peaks are not known; "+howToRecord(snap, lackTrace))
	}
	return s, nil
}

func summarizeDevice(snap *snapshot.Snapshot, t *timeline.Timeline) DeviceSummary {
	d := DeviceSummary{Device: t.Device, Events: len(t.Events), Actions: countActions(t), Dropped: t.Dropped, Failures: len(t.Failures)}
	var declared []snapshot.Pool
	if i := slices.IndexFunc(snap.Devices, func(x snapshot.Device) bool { return x.Ordinal == t.Device }); i >= 0 {
		about := snap.Devices[i]
		d.Backend, d.Name, d.Capacity, d.Limit, declared = about.Backend, about.Name, about.Capacity, about.Limit, about.Pools
	}
	if t.HasTrace() {
		d.PeakAllocated, d.PeakReserved = t.Allocated[t.Peak], slices.Max(t.Reserved)
	}
	var segments []*snapshot.Segment
	for i := range snap.Segments {
		if seg := &snap.Segments[i]; seg.Device == t.Device {
			segments = append(segments, seg)
			u := usageOf(seg)
			d.add(u)
			if seg.Small {
				d.Small.add(u)
			} else {
				d.Large.add(u)
			}
		}
	}
	if len(segments) == 0 {
		d.TraceEnd = t.Allocated[t.Now()]
	}
	d.Pools, d.Streams, d.Registrations = summarizePools(declared, segments), summarizeStreams(segments), summarizeRegistrations(segments)
	return d
}

func countActions(t *timeline.Timeline) map[string]int {
	counts := map[string]int{}
	for action, n := range t.Counts {
		if n > 0 && trace.Action(action) != trace.Unknown {
			counts[trace.Action(action).String()] += n
		}
	}
	for i := 0; t.Counts[trace.Unknown] > 0 && i < len(t.Events); i++ {
		if e := &t.Events[i]; e.Action == trace.Unknown {
			counts[cmp.Or(cmp.Or(e.Recorded, &trace.Recorded{}).Action, e.Action.String())]++
		}
	}
	return counts
}

// summarizePools lists the pools that the device declares, even empty ones, and then those that only segments name.
func summarizePools(declared []snapshot.Pool, segments []*snapshot.Segment) []PoolSummary {
	type key struct {
		name    string
		private bool
	}
	pools, members := []PoolSummary{}, map[key][]*snapshot.Segment{}
	for i, p := range declared {
		if _, seen := members[key{p.Name, i > 0}]; !seen {
			members[key{p.Name, i > 0}] = nil
			pools = append(pools, PoolSummary{Name: p.Name, Private: i > 0, Policy: p.Policy, Limit: p.Limit})
		}
	}
	for _, seg := range segments {
		k := key{textfmt.Pool(seg.Pool, seg.PoolID), seg.Private()}
		if _, seen := members[k]; !seen {
			pools = append(pools, PoolSummary{Name: k.name, Private: k.private})
		}
		members[k] = append(members[k], seg)
	}
	for i := range pools {
		p := &pools[i]
		p.Streams = summarizeStreams(members[key{p.Name, p.Private}])
		for _, s := range p.Streams {
			p.add(s.Usage)
		}
	}
	place := map[bool]int{true: 1}
	slices.SortStableFunc(pools, func(x, y PoolSummary) int {
		return cmp.Or(cmp.Compare(place[x.Private], place[y.Private]), cmp.Compare(y.Reserved, x.Reserved))
	})
	return pools
}

func summarizeStreams(segments []*snapshot.Segment) []StreamSummary {
	streams := map[device.StreamID]StreamSummary{}
	for _, seg := range segments {
		s := StreamSummary{seg.Stream, streams[seg.Stream].Usage}
		s.add(usageOf(seg))
		streams[seg.Stream] = s
	}
	return sortedValues(streams, func(x, y StreamSummary) int {
		return cmp.Or(cmp.Compare(y.Reserved, x.Reserved), cmp.Compare(x.Stream, y.Stream))
	})
}

func summarizeRegistrations(segments []*snapshot.Segment) []Registration {
	held := map[string]Registration{}
	for _, seg := range segments {
		for _, name := range seg.Registered {
			held[name] = Registration{name, held[name].Segments + 1, held[name].Bytes + seg.Size}
		}
	}
	return sortedValues(held, func(x, y Registration) int { return cmp.Compare(x.Communicator, y.Communicator) })
}

// sortedValues is never nil, so that it encodes as a list.
func sortedValues[K comparable, V any](m map[K]V, compare func(x, y V) int) []V {
	values := slices.AppendSeq(make([]V, 0, len(m)), maps.Values(m))
	slices.SortFunc(values, compare)
	return values
}

func usageOf(seg *snapshot.Segment) Usage {
	var u Usage
	for i := range seg.Blocks {
		switch b := &seg.Blocks[i]; {
		case b.State == snapshot.Allocated:
			u.Allocated, u.Blocks = u.Allocated+b.Size, u.Blocks+1
			if b.Requested > 0 { // the oldest files do not say
				u.Rounding += max(b.Size-b.Requested, 0)
			}
		case b.State == snapshot.PendingFree:
			u.Pending += b.Size
		case !seg.Paused && !seg.Releasing:
			u.LargestFree = max(u.LargestFree, b.Size)
		}
	}
	if seg.Paused {
		u.Paused = seg.Size
		return u
	}
	u.Segments, u.Reserved, u.Cached = 1, seg.Size, max(seg.Size-u.Allocated-u.Pending, 0)
	if u.Cached == u.Reserved {
		u.Idle = u.Cached
	}
	return u
}

func (u *Usage) add(v Usage) {
	u.Segments += v.Segments
	u.Reserved += v.Reserved
	u.Allocated += v.Allocated
	u.Blocks += v.Blocks
	u.Rounding += v.Rounding
	u.Pending += v.Pending
	u.Cached += v.Cached
	u.Idle += v.Idle
	u.LargestFree = max(u.LargestFree, v.LargestFree)
	u.Paused += v.Paused
}

// timelinesOf returns the timeline of one device, or of each for nil.
func (rec *Recording) timelinesOf(ordinal *int) (all []*timeline.Timeline) {
	for _, d := range timeline.Devices(rec.snap) {
		if ordinal == nil || *ordinal == d {
			all = append(all, rec.Timeline(d))
		}
	}
	return all
}

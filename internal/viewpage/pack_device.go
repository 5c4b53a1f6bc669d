package viewpage

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// deviceData is one device's timeline and explanation. page/history.js reads it.
type deviceData struct {
	Ordinal  int             `json:"ordinal"`
	Name     string          `json:"name"`
	Limit    device.Size     `json:"limit"`
	Now      timeline.Moment `json:"now"`
	Peak     timeline.Moment `json:"peak"`
	Failures []int           `json:"failures,omitempty"`
	Notes    []string        `json:"notes,omitempty"`
	Banks    banks           `json:"banks,omitempty"`

	Explanation *analysis.Explanation `json:"explanation"`
	Unexplained string                `json:"unexplained"` // why there is none
	// Culprits has, for each block of each finding, its row in Blocks, or -1.
	Culprits [][]int `json:"culprits,omitempty"`
	Sound    bool    `json:"sound"`
	// Request is the size of the request that the explanation was asked about, or 0.
	Request device.Size `json:"request"`

	Blocks table `json:"blocks"` // by address, then age
	Spans  table `json:"spans"`  // by address
	// Registrations has the distinct lists of communicators. The first is empty.
	Registrations [][]string `json:"registrations"`
	// Held has each registration that the trace knows of. It is complete from the moment HeldFrom on.
	Held     table           `json:"held"`
	HeldFrom timeline.Moment `json:"heldFrom"`
	Events   table           `json:"events"`
	Others   table           `json:"others"` // the events that are not of a block
	Ranges   table           `json:"ranges"` // the annotations, by depth, then start
	// Totals has the bytes at each moment if the file records those apart from its blocks, and is otherwise empty.
	Totals table `json:"totals"`
}

// The bits of a span's flags.
const (
	flagSmall = 1 << iota
	flagExpandable
	flagPaused
	flagReleasing
	flagPrivate
)

func (p *packer) addDevice(t *timeline.Timeline, why *analysis.Explanation) *deviceData {
	d := &deviceData{
		Ordinal: t.Device, Now: t.Now(), Peak: t.Peak, Failures: t.Failures, Notes: t.Notes,
		Explanation: why,
	}
	p.Devices = append(p.Devices, d)
	for _, known := range p.snap.Devices {
		if known.Ordinal == t.Device {
			d.Name = known.Name
		}
	}

	blocks := make([]*timeline.Block, len(t.Blocks))
	for i := range t.Blocks {
		blocks[i] = &t.Blocks[i]
	}
	slices.SortFunc(blocks, func(x, y *timeline.Block) int {
		return cmp.Or(cmp.Compare(x.Addr, y.Addr), cmp.Compare(x.From, y.From), cmp.Compare(x.Until, y.Until))
	})
	spans := spansOf(p.snap, t)
	used := make([]extent, 0, len(blocks)+len(spans))
	for _, b := range blocks {
		used = append(used, extent{b.Addr, b.Size})
	}
	for i := range spans {
		used = append(used, extent{spans[i].Addr, spans[i].Size})
	}
	for _, r := range t.Registrations {
		used = append(used, extent{r.Addr, r.Size})
	}
	d.Banks = newBanks(used)

	p.addBlocks(d, t, blocks)
	p.addSpans(d, spans)
	p.addHeld(d, t)
	p.addEvents(d, t)
	p.addTotals(d, t)
	if why != nil {
		d.Sound = why.Sound()
		d.Limit, d.Culprits = why.Limit, culprits(why, blocks)
	}
	return d
}

// spansOf returns the spans by address. Paused segments, which a timeline leaves out, are there at the last moment.
func spansOf(snap *snapshot.Snapshot, t *timeline.Timeline) []timeline.Span {
	spans := slices.Clone(t.Spans)
	for _, s := range snap.Segments {
		if s.Device == t.Device && s.Paused {
			spans = append(spans, timeline.Span{Segment: s, From: t.Now(), Until: t.Now() + 1, Mapped: t.Now()})
		}
	}
	slices.SortStableFunc(spans, func(x, y timeline.Span) int { return cmp.Compare(x.Addr, y.Addr) })
	return spans
}

func culprits(why *analysis.Explanation, blocks []*timeline.Block) [][]int {
	m := timeline.Moment(why.Moment)
	all := make([][]int, len(why.Findings))
	for f, finding := range why.Findings {
		for _, c := range finding.Blocks {
			i := sort.Search(len(blocks), func(i int) bool {
				return blocks[i].Addr > c.Addr || blocks[i].Addr == c.Addr && blocks[i].From > m
			}) - 1
			if i >= 0 && blocks[i].Addr != c.Addr {
				i = -1
			}
			all[f] = append(all[f], i)
		}
	}
	return all
}

// streamNames returns a function that gives the text of a stream.
func (p *packer) streamNames() func(device.StreamID) int64 {
	known := map[device.StreamID]int64{}
	return func(s device.StreamID) int64 {
		if _, ok := known[s]; !ok {
			known[s] = p.texts.of(fmt.Sprintf("%#x", uint64(s)))
		}
		return known[s]
	}
}

func (p *packer) addBlocks(d *deviceData, t *timeline.Timeline, all []*timeline.Block) {
	n, stream := len(all), p.streamNames()
	d.Blocks = table{
		"position": p.steps(n, func(i int) int64 { return d.Banks.position(all[i].Addr) }),
		"size":     p.values(n, func(i int) int64 { return shown(all[i].Size) }),
		"slack":    p.values(n, func(i int) int64 { return shown(all[i].Size) - shown(all[i].Requested) }),
		"from":     p.steps(n, func(i int) int64 { return int64(all[i].From) }),
		"held":     p.values(n, func(i int) int64 { return int64(all[i].Freed - all[i].From) }),
		"waited":   p.values(n, func(i int) int64 { return int64(all[i].Until - all[i].Freed) }),
		"stream":   p.values(n, func(i int) int64 { return stream(all[i].Stream) }),
		"origin":   p.values(n, func(i int) int64 { return p.origin(all[i].Stack, all[i].Label, all[i].Size) }),
		"freer": p.values(n, func(i int) int64 { // the stack of its free, if that is another
			b := all[i]
			if b.Freed == 0 || b.Freed >= t.Now() {
				return 0
			}
			if e := &t.Events[b.Freed-1]; e.Action != trace.Alloc && e.Stack != b.Stack {
				return p.stacks.of(e.Stack)
			}
			return 0
		}),
	}
}

func (p *packer) addSpans(d *deviceData, all []timeline.Span) {
	n, stream := len(all), p.streamNames()
	var lists numbering[string]
	list := func(names []string) int64 {
		number := lists.of(fmt.Sprintf("%q", names))
		if int(number) == len(d.Registrations) {
			d.Registrations = append(d.Registrations, append([]string{}, names...))
		}
		return number
	}
	list(nil)
	d.Spans = table{
		"position":   p.steps(n, func(i int) int64 { return d.Banks.position(all[i].Addr) }),
		"size":       p.values(n, func(i int) int64 { return shown(all[i].Size) }),
		"from":       p.values(n, func(i int) int64 { return int64(all[i].From) }),
		"until":      p.values(n, func(i int) int64 { return int64(all[i].Until) }),
		"mapped":     p.values(n, func(i int) int64 { return int64(all[i].Mapped) }),
		"stream":     p.values(n, func(i int) int64 { return stream(all[i].Stream) }),
		"pool":       p.values(n, func(i int) int64 { return p.texts.of(textfmt.Pool(all[i].Pool, all[i].PoolID)) }),
		"flags":      p.values(n, func(i int) int64 { return flags(&all[i].Segment) }),
		"stack":      p.values(n, func(i int) int64 { return p.stacks.of(all[i].Stack) }),
		"registered": p.values(n, func(i int) int64 { return list(all[i].Registered) }),
	}
}

func (p *packer) addHeld(d *deviceData, t *timeline.Timeline) {
	all, n := t.Registrations, len(t.Registrations)
	d.HeldFrom = t.RegistrationsFrom
	d.Held = table{
		"position": p.steps(n, func(i int) int64 { return d.Banks.position(all[i].Addr) }),
		"size":     p.values(n, func(i int) int64 { return shown(all[i].Size) }),
		"from":     p.steps(n, func(i int) int64 { return int64(all[i].From) }),
		"until":    p.values(n, func(i int) int64 { return int64(all[i].Until) }),
		"holder":   p.values(n, func(i int) int64 { return p.texts.of(all[i].Holder) }),
	}
}

func (p *packer) addTotals(d *deviceData, t *timeline.Timeline) {
	n := 0
	if slices.ContainsFunc(p.snap.Traces, func(each snapshot.Trace) bool { return each.Device == t.Device && len(each.Totals) > 0 }) {
		n = len(t.Allocated)
	}
	d.Totals = table{
		"allocated": p.steps(n, func(m int) int64 { return shown(t.Allocated[m]) }),
		"reserved":  p.steps(n, func(m int) int64 { return shown(t.Reserved[m]) }),
	}
}

func bit(set bool, flag int64) int64 {
	if set {
		return flag
	}
	return 0
}

func flags(s *snapshot.Segment) int64 {
	return bit(s.Small, flagSmall) | bit(s.Expandable, flagExpandable) | bit(s.Paused, flagPaused) |
		bit(s.Releasing, flagReleasing) | bit(s.Private(), flagPrivate)
}

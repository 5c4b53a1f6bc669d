package analysis

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// TopOptions has the fields of its public namesake, which documents them.
type TopOptions struct {
	Device      *int
	At          When
	By          Grouping
	N           int
	Skip        []string
	WholeStacks bool
}

// Ranking says who holds one device's memory at one moment. Holders, Rest and Unknown add up to Allocated.
type Ranking struct {
	Device int  `json:"device"`
	At     When `json:"at"`
	// Moment is the number of events before it. One more than the trace has means the snapshot itself.
	Moment int `json:"moment"`
	// By is the grouping that was asked for, unless no block has what that takes.
	By Grouping `json:"by"`
	// Inferred says that the file does not record the categories, or some of the phases, so that they were worked out.
	Inferred  bool        `json:"inferred"`
	Allocated device.Size `json:"allocated_bytes"`
	Blocks    int         `json:"allocated_blocks"`
	Pending   device.Size `json:"pending_bytes"`
	Reserved  device.Size `json:"reserved_bytes"` // 0 if the file knows of no segments

	Holders []Holder `json:"holders"` // the largest first
	Rest    Amount   `json:"rest"`    // the holders after the first N
	Unknown Amount   `json:"unknown"` // the blocks that lack what the grouping goes by
	// UnknownSizes is the sizes of block that make up the most of Unknown, which is all that is known of it.
	UnknownSizes []Holder `json:"unknown_sizes"`
	// Phases has the peak of each phase over the whole trace, the highest first, in a ranking by phase.
	Phases []Phase  `json:"phases,omitempty"`
	Notes  []string `json:"notes"`

	omitted int // the holders in Rest
}

// Holder is a group of allocated blocks.
type Holder struct {
	Owner
	Amount
}

// Top ranks those who hold a device's memory. It returns [ErrLacks] if the snapshot does not have the moment.
func Top(snap *snapshot.Snapshot, o TopOptions) (*Ranking, error) { return NewRecording(snap).Top(o) }

// Top is the package's [Top].
func (rec *Recording) Top(o TopOptions) (*Ranking, error) {
	snap := rec.snap
	if err := cmp.Or(checkDevice(snap, o.Device), checkGrouping(o.By, o.N)); err != nil {
		return nil, err
	}
	if o.WholeStacks {
		o.By = cmp.Or(o.By, ByStack)
	}
	t, at := rec.Timeline(timeline.Choose(snap, o.Device)), cmp.Or(o.At, AtNow)
	m, err := at.moment(snap, t)
	if err != nil {
		return nil, err
	}
	blocks := blocksIn(t, m, snapshot.Allocated)
	g, notes := newGrouper(snap, cmp.Or(o.By, BySite), o.Skip, blocks)
	notes = append(notes, g.nameGroups(rec, t, blocks)...)
	r := &Ranking{
		Device: t.Device, At: at, Moment: int(m), By: g.by, Inferred: g.inferred, Allocated: t.Allocated[m], Blocks: len(blocks),
		Pending: t.Active[m] - t.Allocated[m], Reserved: t.Reserved[m],
		Notes: append([]string{}, notes...),
	}
	r.rank(g, blocks, o.N, o.WholeStacks)
	r.Unknown.Bytes += unrecordedBytes(t, m, blocks)
	var sizes Ranking
	sizes.rank(&grouper{by: BySize}, slices.DeleteFunc(blocks, func(b *timeline.Block) bool { return g.key(b) != groupKey{} }), unknownSizes, false)
	r.UnknownSizes = sizes.Holders
	if g.by == ByPhase {
		r.Phases = g.phases.peaks(o.N)
	}

	if r.Unknown.Blocks > 0 && g.by.needsStacks() && ofPyTorchProgram(snap, t) {
		r.Notes = append(r.Notes, "a block has no stack if it is older than the recording, "+
			`or if the backward pass made it and stacks="python" was set`)
	}
	if at != AtNow || !slices.ContainsFunc(snap.Segments, func(s snapshot.Segment) bool { return s.Device == t.Device }) {
		r.Notes = append(r.Notes, t.Notes...)
	}
	r.Notes = append(r.Notes, otherDevices(snap, t, o.Device)...)
	return r, nil
}

// otherDevices returns a note if t's device was not asked for, but chosen among several.
func otherDevices(snap *snapshot.Snapshot, t *timeline.Timeline, asked *int) []string {
	others := slices.DeleteFunc(timeline.Devices(snap), func(d int) bool { return d == t.Device })
	if len(others) == 0 || asked != nil {
		return nil
	}
	return []string{"this is one device only; the file also has " + deviceList(others)}
}

// unrecordedBytes returns what the allocator counted at a moment beyond its blocks, in a recording that missed some calls.
func unrecordedBytes(t *timeline.Timeline, m timeline.Moment, blocks []*timeline.Block) device.Size {
	bytes := t.Allocated[m]
	for _, b := range blocks {
		bytes -= b.Size
	}
	return bytes
}

// unknownSizes is the most sizes that a ranking gives of the blocks that have no owner.
const unknownSizes = 3

// rank fills in Holders, Rest and Unknown.
func (r *Ranking) rank(g *grouper, blocks []*timeline.Block, n int, wholeStacks bool) {
	sums := g.tally(blocks)
	r.Holders, r.Unknown = []Holder{}, sums[groupKey{}]
	delete(sums, groupKey{})
	for i, key := range heaviestFirst(sums, func(a Amount) device.Size { return a.Bytes }) {
		if i < n || n == 0 {
			r.Holders = append(r.Holders, Holder{g.owner(key, wholeStacks), sums[key]})
		} else {
			r.Rest.add(sums[key])
			r.omitted++
		}
	}
}

// String returns a line on the moment, and a table of the holders.
func (r *Ranking) String() string {
	text := fmt.Sprintf("Device %d, %s: %v allocated in %s%s%s\n", r.Device, r.At.describe(r.Moment), r.Allocated, textfmt.Count(r.Blocks, "block"),
		sizeIfAny(", %v pending", r.Pending), sizeIfAny(", %v reserved", r.Reserved))
	rows := [][]string{{"bytes", "share", "blocks", r.By.heading(r.Inferred)}}
	row := func(a Amount, o Owner) {
		if a != (Amount{}) {
			share := fmt.Sprintf("%.1f%%", 100*float64(a.Bytes)/float64(max(r.Allocated, 1)))
			rows = append(rows, OwnerRows(o, a.Bytes.String(), share, strconv.Itoa(a.Blocks))...)
		}
	}
	for _, h := range r.Holders {
		row(h.Amount, h.Owner)
	}
	row(r.Rest, restOwner(r.omitted))
	unknown := UnknownOwner(r.By)
	for _, h := range r.UnknownSizes {
		unknown.context = append(unknown.context, fmt.Sprintf("%s of %v", textfmt.Count(h.Blocks, "block"), h.BlockSize))
	}
	row(r.Unknown, unknown)
	if len(rows) > 1 {
		text += "\n" + textfmt.Table("rrrl", rows)
	}
	return text + phasesText(r.Phases) + textfmt.Notes(r.Notes)
}

func restOwner(groups int) Owner {
	if groups == 0 { // in a report that was decoded
		return Owner{Name: "(the rest)"}
	}
	return Owner{Name: fmt.Sprintf("(%d more)", groups)}
}

// heading returns the title of the column of holders.
func (by Grouping) heading(inferred bool) string {
	if by == ByCategory && inferred {
		return "category (inferred)"
	}
	return string(by)
}

package analysis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Grouping is what the blocks that are summed together have in common.
type Grouping string

// The groupings. Under the first two, a block that has no stack goes by its label.
const (
	BySite  Grouping = "site"  // the innermost frame that is the user's
	ByStack Grouping = "stack" // all the frames
	ByLabel Grouping = "label"
	BySize  Grouping = "size"
	// ByCategory is what a block holds: parameters, gradients, optimizer state, activations, temporaries and a few more.
	ByCategory Grouping = "category"
	// ByPhase is the annotations that were open when a block was allocated, or else the pass that is inferred.
	ByPhase  Grouping = "phase"
	ByModule Grouping = "module" // the innermost nn.Module that was running, and the line that called it
	ByFile   Grouping = "file"   // the file of the site
)

// Groupings returns every grouping.
func Groupings() []Grouping {
	return []Grouping{BySite, ByStack, ByCategory, ByPhase, ByModule, ByFile, ByLabel, BySize}
}

func (by Grouping) needsStacks() bool {
	return by == BySite || by == ByStack || by == ByModule || by == ByFile
}

// Amount is some blocks, or a change in them.
type Amount struct {
	Bytes  device.Size `json:"bytes"`
	Blocks int         `json:"blocks"`
}

func (a *Amount) add(b Amount) { a.Bytes, a.Blocks = a.Bytes+b.Bytes, a.Blocks+b.Blocks }

// Owner is what a group of blocks has in common.
type Owner struct {
	// Name is for people: the site, the label in brackets, the size, or the name of the category, phase, module or file.
	Name string `json:"name"`
	// Site is the user's frame, or else the one that says most. It is nil if the group does not go by stacks.
	Site *Call `json:"site,omitempty"`
	// Stack is the calls, innermost first, of a group that goes by the whole stack.
	Stack     []Call      `json:"stack,omitempty"`
	Label     string      `json:"label,omitempty"`
	BlockSize device.Size `json:"block_size,omitempty"`

	context []string // lines that tell its stack from others with the same site
}

// Call is a frame of a stack.
type Call struct {
	Function string `json:"function"`
	File     string `json:"file"`
	Line     int    `json:"line"`
}

// groupKey tells groups apart. The zero key is that of the blocks that lack what a grouping goes by.
type groupKey struct {
	frames int // counts the distinct sites or stacks from 1
	label  string
	name   string // of the category, phase, module or file
	size   device.Size
}

// grouper sorts blocks into groups by what their stacks say, so the blocks may come from several snapshots.
type grouper struct {
	by       Grouping
	skip     site.Skip
	byStack  map[*trace.Stack]int
	byKey    map[string]int
	examples []*trace.Stack // the first stack of each groupKey.frames

	// names has the name of each block's group, in a grouping that goes by names. See [grouper.nameGroups].
	names    map[*timeline.Block]string
	inferred bool
	phases   *phases // of the timeline whose groups were named last
}

func checkGrouping(by Grouping, n int) error {
	if n < 0 {
		return fmt.Errorf("%w: cannot list %d groups", device.ErrInvalid, n)
	}
	if by != "" && !slices.Contains(Groupings(), by) {
		return fmt.Errorf("%w: cannot group by %q: choose one of %s", device.ErrInvalid, by, Groupings())
	}
	return nil
}

// newGrouper groups as asked, or by size if no block has what that takes, and then it returns a note.
func newGrouper(snap *snapshot.Snapshot, by Grouping, skip []string, blocks ...[]*timeline.Block) (g *grouper, notes []string) {
	g = &grouper{by: by, skip: skip, byStack: map[*trace.Stack]int{}, byKey: map[string]int{}, examples: []*trace.Stack{nil}}
	all := slices.Concat(blocks...)
	stacks := slices.ContainsFunc(all, func(b *timeline.Block) bool { return b.Stack != nil })
	labels := slices.ContainsFunc(all, func(b *timeline.Block) bool { return b.Label != "" })
	switch {
	case len(all) == 0, by == BySize, by == ByCategory, by == ByPhase, by == ByLabel && labels, by.needsStacks() && stacks:
		return g, nil
	case by == ByLabel:
		g.by = BySize
		return g, []string{"no block has a label, so they are grouped by size"}
	case labels:
		g.by = ByLabel
	default:
		g.by = BySize
	}
	return g, []string{fmt.Sprintf("no block has a stack, so they are grouped by %s; %s", g.by, howToRecord(snap, lackStacks))}
}

func (g *grouper) key(b *timeline.Block) groupKey {
	switch {
	case g.names != nil:
		return groupKey{name: g.names[b]}
	case g.by == BySize:
		return groupKey{size: b.Size}
	case g.by == ByLabel || len(b.Stack.Frames()) == 0:
		return groupKey{label: b.Label}
	}
	return groupKey{frames: g.identify(b.Stack)}
}

// rounding is the group of the bytes that blocks have beyond what was asked for, in a grouping by category.
var rounding = groupKey{name: "rounding by the allocator"}

func (g *grouper) tally(blocks []*timeline.Block) map[groupKey]Amount {
	sums := map[groupKey]Amount{}
	for _, b := range blocks {
		key := g.key(b)
		size := b.Size
		// A category counts the bytes of its tensors, so that it is the same however the allocator happened to place them.
		if g.by == ByCategory && key != (groupKey{}) && 0 < b.Requested && b.Requested < b.Size {
			size = b.Requested
			sums[rounding] = Amount{Bytes: sums[rounding].Bytes + b.Size - size}
		}
		sums[key] = Amount{sums[key].Bytes + size, sums[key].Blocks + 1}
	}
	return sums
}

// identify returns the number that the stacks of the same site, or of the same calls, have in common.
func (g *grouper) identify(s *trace.Stack) int {
	if id, ok := g.byStack[s]; ok {
		return id
	}
	var calls []trace.Frame
	if g.by == ByStack {
		calls = s.Frames()
	}
	key := site.Key(s.Frames()[g.skip.Index(s)], calls)
	id, ok := g.byKey[key]
	if !ok {
		id = len(g.examples)
		g.examples = append(g.examples, s)
		g.byKey[key] = id
	}
	g.byStack[s] = id
	return id
}

// heaviestFirst returns the keys of groups in order. Of equal weights, stacks go as they were first met, and the others by label or size.
func heaviestFirst[V any](groups map[groupKey]V, weight func(V) device.Size) []groupKey {
	return slices.SortedFunc(maps.Keys(groups), func(x, y groupKey) int {
		return cmp.Or(cmp.Compare(weight(groups[y]), weight(groups[x])),
			cmp.Compare(x.frames, y.frames), cmp.Compare(x.label, y.label), cmp.Compare(x.name, y.name), cmp.Compare(y.size, x.size))
	})
}

// briefCallers is how many of the user's callers are shown, short of the whole stack.
const briefCallers = 3

func (g *grouper) owner(key groupKey, wholeStack bool) Owner {
	switch {
	case key.name != "":
		return Owner{Name: key.name}
	case g.by == BySize:
		return Owner{Name: "blocks of " + key.size.String(), BlockSize: key.size}
	case key.frames == 0:
		return Owner{Name: site.Name(nil, key.label), Label: key.label}
	}
	s := g.examples[key.frames]
	frames, at := s.Frames(), g.skip.Index(s)
	o := Owner{Name: site.Describe(frames[at]), Site: &Call{frames[at].Function, frames[at].File, frames[at].Line}}
	if g.by != ByStack {
		return o
	}
	for _, f := range frames {
		o.Stack = append(o.Stack, Call{f.Function, f.File, f.Line})
		if wholeStack {
			o.context = append(o.context, site.Describe(f))
		}
	}
	if wholeStack {
		return o
	}
	if callee := site.Callee(s, at); callee >= 0 {
		o.context = append(o.context, "in "+site.Describe(frames[callee]))
	}
	callers := g.skip.Callers(s, at)
	for _, f := range callers[:min(len(callers), briefCallers)] {
		o.context = append(o.context, "from "+site.Describe(f))
	}
	return o
}

// blocksIn returns the blocks that are in a state at a moment.
func blocksIn(t *timeline.Timeline, m timeline.Moment, state snapshot.State) (blocks []*timeline.Block) {
	for b := range t.Live(m) {
		if b.State(m) == state {
			blocks = append(blocks, b)
		}
	}
	return blocks
}

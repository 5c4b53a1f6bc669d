package analysis

import (
	"slices"

	"github.com/segalloc/segalloc/internal/analysis/category"
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// nameGroups names the groups of some blocks of a timeline, if the grouping goes by
// names: of categories, phases, modules or files. It returns notes on how sure they are.
func (g *grouper) nameGroups(rec *Recording, t *timeline.Timeline, blocks []*timeline.Block) []string {
	snap := rec.snap
	switch g.by {
	case ByCategory:
		table := kept(rec.categories, t, category.New)
		g.name(blocks, func(b *timeline.Block) string { return string(table.Of(b)) })
		g.inferred = g.inferred || table.Basis != category.Recorded
		return categoryNotes(snap, table, blocks)
	case ByPhase:
		g.phases = kept(rec.phases, t, newPhases)
		g.name(blocks, g.phases.of)
		g.inferred = g.inferred || g.phases.inferred
		return g.phases.notes(snap)
	case ByModule:
		g.nameStacks(blocks, moduleName)
		inModule := func(b *timeline.Block) bool { return g.names[b] != outsideModules && g.names[b] != "" }
		if snap.Source == snapshot.Profiler && !slices.ContainsFunc(blocks, inModule) {
			return []string{"the profiler records modules only if with_stack=True is set"}
		}
		if slices.ContainsFunc(blocks, func(b *timeline.Block) bool { return g.names[b] == outsideModules }) {
			return []string{"a module has what its forward pass allocates; a file does not say whose a parameter or a gradient is"}
		}
	case ByFile:
		g.nameStacks(blocks, g.fileName)
	default:
	}
	return nil
}

func (g *grouper) name(blocks []*timeline.Block, nameOf func(*timeline.Block) string) {
	if g.names == nil {
		g.names = map[*timeline.Block]string{}
	}
	for _, b := range blocks {
		g.names[b] = nameOf(b)
	}
}

// nameStacks is name for a name that depends on the stack alone. A block without a stack gets none.
func (g *grouper) nameStacks(blocks []*timeline.Block, nameOf func(*trace.Stack) string) {
	known := map[*trace.Stack]string{nil: ""}
	g.name(blocks, func(b *timeline.Block) string {
		if _, ok := known[b.Stack]; !ok {
			known[b.Stack] = site.MaskPerProcess(nameOf(b.Stack))
		}
		return known[b.Stack]
	})
}

const outsideModules = "(outside any module)"

func moduleName(s *trace.Stack) string {
	if name := site.Module(s); name != "" {
		return name
	}
	return outsideModules
}

func (g *grouper) fileName(s *trace.Stack) string {
	i := g.skip.Index(s)
	if i < 0 {
		return ""
	}
	return site.File(s.Frames()[i])
}

// categoryNotes says what the categories of some blocks rest on, and what would make them surer.
func categoryNotes(snap *snapshot.Snapshot, table *category.Table, blocks []*timeline.Block) (notes []string) {
	has := func(c category.Category) bool {
		return slices.ContainsFunc(blocks, func(b *timeline.Block) bool { return table.Of(b) == c })
	}
	switch table.Basis {
	case category.Recorded:
		return nil
	case category.Nothing:
		return []string{"categories are inferred from the stacks or the backward passes of a PyTorch program, and the file shows neither; " +
			howToRecord(snap, lackStacks)}
	case category.StacksOnly:
		notes = append(notes, "the categories are inferred from stacks and sizes alone, so temporaries count as activations; "+howToRecord(snap, lackTrace))
	case category.NoBackward:
		notes = append(notes, "the categories are inferred; the trace shows no backward pass, so the activations are what is live when a forward pass ends")
	case category.Order:
		notes = append(notes, "the categories are inferred from the sizes of blocks and the order of their frees alone; "+howToRecord(snap, lackStacks))
	case category.Passes:
		notes = append(notes, "the categories are inferred from where each block was allocated, when it was freed, and its size")
	}
	if has(category.ProbablyParameters) {
		notes = append(notes, `"probably parameters" have no stack, were there before the model ran, and are never freed; `+
			"a cache, or the state of an optimizer that did not run, would look the same")
	}
	older := slices.ContainsFunc(blocks, func(b *timeline.Block) bool { return b.From == 0 && b.Stack == nil })
	if older && snap.Source == snapshot.Profiler {
		notes = append(notes, "a profiler's trace has one sum for the older memory that it never frees, such as parameters and "+
			"optimizer state; export_memory_timeline records their categories in a file whose name ends in .raw.json.gz")
	} else if older && table.Basis != category.StacksOnly {
		notes = append(notes, "blocks that are older than the recording can be told only by their sizes; to be sure of them, start recording before the model is made")
	}
	return notes
}

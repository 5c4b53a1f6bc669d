package analysis

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis/category"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Phase is what happened in one phase and in those nested inside it, over all the times that the trace enters it.
type Phase struct {
	Name string `json:"name"`
	// Peak is the most bytes that were allocated on the device just after an allocation in the phase.
	Peak        device.Size `json:"peak_allocated_bytes"`
	PeakMoment  int         `json:"peak_moment"` // the number of events up to then
	Allocations int         `json:"allocations"`
}

// deepestPhase is how many nested annotations the name of a phase has, from the outermost.
const deepestPhase = 4

// phases names the phase of each moment of a timeline.
type phases struct {
	t *timeline.Timeline
	// starts has the moments at which the open annotations change, in order, and paths has the phases from
	// then on, the outermost first. The name of each begins with that of the one around it.
	starts []timeline.Moment
	paths  [][]string
	passes *category.Table
	// inferred says that some allocation is in a pass that was inferred, since no annotation names it.
	inferred bool
}

func newPhases(t *timeline.Timeline) *phases {
	p := &phases{t: t, passes: category.New(t)}
	var open []timeline.Range
	// closeUpTo ends the open ranges in the order of their ends. Those of different threads need not nest.
	closeUpTo := func(m timeline.Moment) {
		for len(open) > 0 {
			end := slices.MinFunc(open, func(x, y timeline.Range) int { return cmp.Compare(x.Until, y.Until) }).Until
			if end > m {
				return
			}
			open = slices.DeleteFunc(open, func(r timeline.Range) bool { return r.Until == end })
			p.change(end, open)
		}
	}
	for _, r := range t.Ranges() {
		closeUpTo(r.From)
		// The profiler's steps would give the same phase a new name each time.
		if r.From < r.Until && len(open) < deepestPhase && !strings.HasPrefix(r.Name, "ProfilerStep#") {
			open = append(open, r)
			p.change(r.From, open)
		}
	}
	closeUpTo(t.Now())
	for b := range t.AllocatedBetween(1, t.Now()-1) {
		if len(p.around(b.From)) > len(p.annotated(b.From)) {
			p.inferred = true
			break
		}
	}
	return p
}

func (p *phases) change(m timeline.Moment, open []timeline.Range) {
	var path []string
	for i, r := range open {
		switch name := textfmt.Shorten(r.Name, 100); {
		case i == 0:
			path = append(path, name)
		case r.Name != open[i-1].Name:
			path = append(path, path[len(path)-1]+" > "+name)
		}
	}
	p.starts = append(p.starts, m)
	p.paths = append(p.paths, path)
}

func (p *phases) annotated(m timeline.Moment) []string {
	after, _ := slices.BinarySearch(p.starts, m+1)
	if after == 0 {
		return nil
	}
	return p.paths[after-1]
}

// around returns the phases of the event before a moment, the outermost first.
func (p *phases) around(m timeline.Moment) []string {
	path := p.annotated(m)
	kind := p.passes.PassAt(m)
	inferred := kind.String() + " (inferred)"
	switch {
	case kind == category.NoPass:
		return path
	case path == nil:
		return []string{inferred}
	}
	// An optimizer that is given a closure, as in Lightning, has both passes inside the annotation of its step.
	if kind != category.Optimizer && len(path) == 1 && strings.HasPrefix(path[0], "Optimizer.step#") {
		return []string{path[0], path[0] + " > " + inferred}
	}
	return path
}

// of returns the innermost phase in which b was allocated, or "" if there is none.
func (p *phases) of(b *timeline.Block) string {
	if b.From == 0 && p.t.HasTrace() {
		return "(before the trace)"
	}
	if path := p.around(b.From); path != nil {
		return path[len(path)-1]
	}
	return ""
}

// peaks returns the n phases with the highest peaks, or all of them if n is 0.
func (p *phases) peaks(n int) []Phase {
	var all []Phase
	index := map[string]int{}
	for b := range p.t.AllocatedBetween(1, p.t.Now()-1) {
		for _, name := range p.around(b.From) {
			if _, ok := index[name]; !ok {
				index[name] = len(all)
				all = append(all, Phase{Name: name})
			}
			phase := &all[index[name]]
			phase.Allocations++
			if allocated := p.t.Allocated[b.From]; allocated > phase.Peak {
				phase.Peak = allocated
				phase.PeakMoment = int(b.From)
			}
		}
	}
	slices.SortStableFunc(all, func(x, y Phase) int { return cmp.Compare(y.Peak, x.Peak) })
	if n > 0 && n < len(all) {
		return all[:n]
	}
	return all
}

func (p *phases) notes(snap *snapshot.Snapshot) []string {
	const howToAnnotate = "to name a phase of a PyTorch program, put it in torch.profiler.record_function"
	switch {
	case !p.t.HasTrace():
		return []string{"without a trace the file does not say when a block was allocated; " + howToRecord(snap, lackTrace)}
	case p.inferred:
		return []string{"the passes that no annotation names are inferred; " + howToAnnotate}
	case len(p.starts) == 0:
		return []string{"no annotation covers any event; " + howToAnnotate}
	}
	return nil
}

// phasesText returns a paragraph with a table of the phases, or nothing.
func phasesText(all []Phase) string {
	if len(all) == 0 {
		return ""
	}
	rows := [][]string{{"peak", "at event", "allocations", "phase"}}
	for _, p := range all {
		rows = append(rows, []string{p.Peak.String(), strconv.Itoa(p.PeakMoment), strconv.Itoa(p.Allocations), textfmt.Shorten(p.Name, 160)})
	}
	return fmt.Sprintf("\nThe most that was allocated during each phase, over the whole trace:\n\n%s", textfmt.Table("rrrl", rows))
}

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
	"github.com/segalloc/segalloc/trace"
)

// StepsOptions has the fields of its public namesake, which documents them.
type StepsOptions struct {
	Device *int
	N      int
}

// StepTable is one device's memory in each step of a program's loop.
type StepTable struct {
	Device int `json:"device"`
	// Inferred says that no annotation marks the steps, so that they were found from what recurs in the trace.
	Inferred bool `json:"inferred"`
	// Before is the part of the trace before the first step, if anything is allocated in it.
	Before *Step  `json:"before,omitempty"`
	Steps  []Step `json:"steps"`
	// After is the part of the trace after the last whole step, if the steps end with the optimizer and anything follows.
	After *Step    `json:"after,omitempty"`
	Notes []string `json:"notes"`

	shown int
}

// Step is the memory of one step. Its moments count the events up to them, and can be given to [AtEvent].
type Step struct {
	Number      int    `json:"step"`           // from 1
	Name        string `json:"name,omitempty"` // of the annotation around it, if there is one
	StartMoment int    `json:"start_moment"`
	PeakMoment  int    `json:"peak_moment"`
	EndMoment   int    `json:"end_moment"`

	Start device.Size `json:"start_allocated_bytes"`
	Peak  device.Size `json:"peak_allocated_bytes"`
	End   device.Size `json:"end_allocated_bytes"`
	// Reserved is the most that was reserved. It is 0 if the file does not say.
	Reserved device.Size `json:"peak_reserved_bytes"`

	Allocations int `json:"allocations"`
	// DriverCalls counts the segments that were made or released, and the times that pages were mapped or unmapped.
	DriverCalls int `json:"driver_calls"`
	Failures    int `json:"failures"`
}

// Steps measures each step of the program's loop. It returns [ErrLacks] if the snapshot has no trace, or shows no loop.
func Steps(snap *snapshot.Snapshot, o StepsOptions) (*StepTable, error) {
	if err := cmp.Or(checkDevice(snap, o.Device), checkGrouping("", o.N)); err != nil {
		return nil, err
	}
	t := timeline.New(snap, timeline.Choose(snap, o.Device))
	if !t.HasTrace() {
		return nil, errNoTrace(snap, t, "steps")
	}
	steps, basis := t.Steps()
	if len(steps) == 0 {
		return nil, fmt.Errorf("%w: the trace of device %d shows no loop; record at least three steps, "+
			`or in PyTorch put each in torch.profiler.record_function("step")`, ErrLacks, t.Device)
	}
	table := &StepTable{Device: t.Device, Inferred: basis != timeline.StepsByMark, Notes: []string{}, shown: o.N}
	if before := measureStep(t, timeline.Step{From: 1, Until: steps[0].From}); before.Allocations > 0 {
		table.Before = &before
	}
	if last := steps[len(steps)-1]; last.Trailing {
		table.After = new(measureStep(t, last))
		steps = steps[:len(steps)-1]
	}
	for i, step := range steps {
		measured := measureStep(t, step)
		measured.Number = i + 1
		table.Steps = append(table.Steps, measured)
	}
	if table.Inferred {
		table.Notes = append(table.Notes, "the steps are "+basis.String())
	}
	if !snap.Source.HasSegments() {
		table.Notes = append(table.Notes, "the file has no segments, so it shows no driver calls")
	}
	table.Notes = append(table.Notes, slices.Concat(t.Notes, otherDevices(snap, t, o.Device))...)
	return table, nil
}

func measureStep(t *timeline.Timeline, step timeline.Step) Step {
	start, end := step.From-1, step.Until-1
	s := Step{
		Name: step.Name, StartMoment: int(start), PeakMoment: int(start), EndMoment: int(end),
		Start: t.Allocated[start], Peak: t.Allocated[start], End: t.Allocated[end], Reserved: t.Reserved[start],
	}
	for m := step.From; m < step.Until; m++ {
		if t.Allocated[m] > s.Peak {
			s.Peak = t.Allocated[m]
			s.PeakMoment = int(m)
		}
		s.Reserved = max(s.Reserved, t.Reserved[m])
		switch e := &t.Events[m-1]; {
		case e.Action == trace.Alloc:
			s.Allocations++
		case e.Action == trace.OOM:
			s.Failures++
		case timeline.Maps(e), timeline.Unmaps(e):
			s.DriverCalls++
		}
	}
	return s
}

// String returns a line on the highest step, and a table.
func (t *StepTable) String() string {
	if len(t.Steps) == 0 {
		return ""
	}
	highest := slices.MaxFunc(t.Steps, func(x, y Step) int { return cmp.Compare(x.Peak, y.Peak) })
	peak := fmt.Sprintf("%v, in step %d", highest.Peak, highest.Number)
	if t.Before != nil && t.Before.Peak > highest.Peak {
		peak = fmt.Sprintf("%v, before the first step", t.Before.Peak)
	}
	if t.After != nil && t.After.Peak > highest.Peak && (t.Before == nil || t.After.Peak > t.Before.Peak) {
		peak = fmt.Sprintf("%v, after the last whole step", t.After.Peak)
	}
	text := fmt.Sprintf("Device %d: %s; the highest peak is %s\n\n", t.Device, textfmt.Count(len(t.Steps), "step"), peak)
	rows := [][]string{{"step", "at start", "peak", "at end", "change", "reserved", "allocations", "driver calls", "peak at event", ""}}
	if t.Before != nil {
		rows = append(rows, t.Before.row("before"))
	}
	// Of the rows that are shown, one is kept for the highest step, wherever that is.
	first, last := t.shown/2, (t.shown-1)/2
	omitted := 0
	for i, s := range t.Steps {
		if t.shown > 0 && len(t.Steps) > t.shown && i >= first && i < len(t.Steps)-last && s != highest {
			omitted++
			continue
		}
		rows = append(rows, omittedSteps(omitted)...)
		rows = append(rows, s.row(strconv.Itoa(s.Number)))
		omitted = 0
	}
	rows = append(rows, omittedSteps(omitted)...)
	if t.After != nil {
		rows = append(rows, t.After.row("after"))
	}
	return text + textfmt.Table("rrrrrrrrrl", rows) + textfmt.Notes(t.Notes)
}

func omittedSteps(n int) [][]string {
	if n == 0 {
		return nil
	}
	return [][]string{{fmt.Sprintf("(%d more)", n)}}
}

func (s *Step) row(title string) []string {
	remark := textfmt.Shorten(s.Name, 60)
	if s.Failures > 0 {
		remark = "ran out of memory"
	}
	change := "-"
	if s.End != s.Start {
		change = signedSize(s.End - s.Start)
	}
	return []string{
		title, s.Start.String(), s.Peak.String(), s.End.String(), change, textfmt.SizeOrDash(s.Reserved),
		strconv.Itoa(s.Allocations), strconv.Itoa(s.DriverCalls), strconv.Itoa(s.PeakMoment), remark,
	}
}

package ranks

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// Explanation is [analysis.Explanation] for a job.
type Explanation struct {
	*Report
	Files []explanationFile `json:"files"`
}

// explanationFile encodes as the report on that file alone, with the fields of its row.
type explanationFile struct {
	*Row
	explanationPart
}

// explanationPart is one level deeper than the row, so that a field which both have is encoded once and not dropped.
type explanationPart struct{ *analysis.Explanation }

// Explain explains every device of each snapshot of a job, and compares the ranks.
func Explain(ctx context.Context, src rankfiles.Source, o analysis.ExplainOptions) (*Explanation, error) {
	m := measurer{options: analysis.TopOptions{Device: o.Device}}
	r, err := m.report(ctx, src, func(row *Row, snap *snapshot.Snapshot, rec *analysis.Recording) (err error) {
		if row.Device == nil {
			return nil
		}
		row.explanation, err = explainFrom(ctx, rec, *row.Device, timeline.Devices(snap), o)
		if err != nil {
			return err
		}
		shown := slices.IndexFunc(row.summary.Devices, func(d analysis.DeviceSummary) bool { return d.Device == row.explanation.Device })
		row.show(&row.summary.Devices[shown])
		return nil
	})
	if err != nil {
		return nil, err
	}
	e := &Explanation{Report: r}
	for _, row := range r.Rows {
		e.Files = append(e.Files, explanationFile{row, explanationPart{row.explanation}})
	}
	rows := r.measured()
	if unsound := where(rows, (*Row).unsound); len(unsound) > 0 {
		r.Summary += " Something is wrong with " + describe(unsound...) + "."
	} else if len(rows) == len(r.Rows) {
		r.Summary += " Nothing is wrong with any of them."
	}
	return e, nil
}

// ExplainEveryDevice is [analysis.Explain] on each device of a snapshot, unless the options name one. It returns the
// explanation of the first device with which something is wrong, with a note on each other such device.
func ExplainEveryDevice(ctx context.Context, snap *snapshot.Snapshot, o analysis.ExplainOptions) (*analysis.Explanation, error) {
	return explainFrom(ctx, analysis.NewRecording(snap), timeline.Choose(snap, o.Device), timeline.Devices(snap), o)
}

// explainFrom begins with the device that is shown if nothing is wrong with any.
func explainFrom(ctx context.Context, rec *analysis.Recording, first int, devices []int, o analysis.ExplainOptions) (*analysis.Explanation, error) {
	others := slices.DeleteFunc(devices, func(ordinal int) bool { return ordinal == first || o.Device != nil })
	o.Device = &first
	shown, err := rec.Explain(ctx, o)
	if err != nil {
		return nil, err
	}
	o.Request = 0 // It failed on one device only.
	for _, ordinal := range others {
		o.Device = &ordinal
		e, err := rec.Explain(ctx, o)
		switch {
		case err != nil:
			return nil, err
		case e.Sound():
		case shown.Sound():
			shown = e
		default:
			shown.Notes = append(shown.Notes, fmt.Sprintf("something is wrong on device %d too: %s", ordinal, strings.TrimSuffix(e.Summary, ".")))
		}
	}
	return shown, nil
}

// Sound reports whether nothing is wrong in any file that has figures.
func (e *Explanation) Sound() bool {
	return !slices.ContainsFunc(e.measured(), (*Row).unsound)
}

func (row *Row) unsound() bool { return row.risen || !row.explanation.Sound() }

// Empty returns what a sentence calls the files that hold nothing, or "" if there are none.
func (e *Explanation) Empty() string {
	if empty := e.empty(); len(empty) > 0 {
		return describe(empty...)
	}
	return ""
}

// String returns the summary, a row for each file, the findings, and the explanation of the file that most needs one.
func (e *Explanation) String() string {
	text := e.text(peakColumn, reservedColumn, growthColumn, column{"verdict", "l", (*Row).Verdict}) + textfmt.Notes(e.Notes)
	rows := e.measured()
	if len(rows) == 0 {
		return text
	}
	worst := slices.MaxFunc(rows, func(x, y *Row) int {
		return cmp.Or(cmp.Compare(severity(x), severity(y)), cmp.Compare(atStake(x), atStake(y)), cmp.Compare(x.peak.bytes, y.peak.bytes))
	})
	return text + "\n== " + textfmt.Printable(worst.Path) + " ==\n" + worst.explanation.String()
}

func severity(row *Row) int {
	switch {
	case row.explanation.Failure != nil:
		return 2
	case row.unsound():
		return 1
	}
	return 0
}

// atStake returns the bytes of the main finding.
func atStake(row *Row) device.Size {
	if len(row.explanation.Findings) == 0 {
		return 0
	}
	return row.explanation.Findings[0].Bytes
}

// Verdict says in a few words what is wrong with a row of an [Explanation] that has figures, or "ok".
func (row *Row) Verdict() string {
	e := row.explanation
	var parts []string
	if e.Failure != nil {
		parts = append(parts, "out of memory")
	}
	for _, f := range e.Findings {
		parts = append(parts, string(f.Cause))
	}
	if row.risen {
		parts = append(parts, "growth since the earlier dumps")
	}
	switch {
	case !row.unsound():
		return "ok"
	case len(parts) == 0:
		return "over the limit"
	}
	return strings.Join(parts, ", ")
}

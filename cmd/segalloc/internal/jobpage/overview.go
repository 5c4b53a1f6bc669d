package jobpage

import (
	_ "embed"
	"fmt"
	"html/template"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// mostFindings is how many findings the overview shows, so that the table stays near the top.
const mostFindings = 8

//go:embed overview.html
var overviewSource string

var overviewTemplate = template.Must(template.New("overview").Funcs(template.FuncMap{
	"text": textfmt.Printable,
	"size": textfmt.SizeOrDash,
}).Parse(overviewSource))

// tone is the class that colours a verdict.
type tone string

const (
	good tone = "good"
	warn tone = "warn"
	bad  tone = "bad"
)

// overview is what overview.html shows.
type overview struct {
	Title, Summary string
	Tone           tone
	Findings       []shownFinding
	Notes          []string
	Ceiling        device.Size // This is the top of every row's curve.
	CurveBox       string
	Rows           []shownRow
}

type shownFinding struct {
	ranks.Finding
	Usual string // This heads the column of what the holders are compared with.
	Row   shownRow
}

type shownRow struct {
	*row
	Linked  bool         // The row's page can be opened.
	Marks   []ranks.Kind // These are the kinds of the findings that set the row apart.
	Outline string
	Tone    tone
	Summary string
}

// overview returns the markup of the overview, with links to the rows that have a page, and with some notes of the caller's.
func (j *Job) overview(hasPage func(*row) bool, notes []string) (template.HTML, error) {
	o := overview{
		Title: j.options.Title, Summary: j.report.Summary, Tone: good, Notes: slices.Concat(j.report.Notes, notes),
		CurveBox: fmt.Sprintf("0 0 %d %d", curveWidth, curveHeight),
	}
	for _, r := range j.rows {
		o.Ceiling = max(o.Ceiling, r.PeakAllocated)
	}
	marks := map[string][]ranks.Kind{}
	for _, f := range j.report.Findings {
		for _, path := range f.Files {
			marks[path] = append(marks[path], f.Kind)
		}
	}
	for _, r := range j.rows {
		shown := shownRow{row: r, Linked: hasPage(r), Marks: marks[r.Path], Outline: r.curve.outline(o.Ceiling)}
		shown.judge()
		o.Rows = append(o.Rows, shown)
		if shown.Tone != good && o.Tone != bad {
			o.Tone = shown.Tone
		}
	}
	for _, f := range j.report.Findings {
		if o.Tone == good && f.Kind != ranks.Heaviest {
			o.Tone = warn
		}
		if len(o.Findings) == mostFindings {
			continue
		}
		shown := shownFinding{Finding: f, Usual: "the others", Row: o.Rows[j.subjectOf(f).Number]}
		if f.Kind == ranks.Growth {
			shown.Usual = "at first"
		}
		o.Findings = append(o.Findings, shown)
	}
	if left := len(j.report.Findings) - len(o.Findings); left > 0 {
		o.Notes = append(o.Notes, fmt.Sprintf("segalloc explain --json has %s", textfmt.Count(left, "more finding")))
	}

	var markup strings.Builder
	err := overviewTemplate.Execute(&markup, o)
	return template.HTML(markup.String()), err //nolint:gosec // The template has escaped all that it was given.
}

// judge fills in what the row's explanation says. Growth from dump to dump shows only in the job's findings.
func (r *shownRow) judge() {
	e := r.explanation
	r.Tone = warn
	if e == nil {
		return
	}
	r.Summary = e.Summary
	switch {
	case e.Failure != nil:
		r.Tone = bad
	case e.Sound() && !slices.Contains(r.Marks, ranks.Growth):
		r.Tone = good
	}
}

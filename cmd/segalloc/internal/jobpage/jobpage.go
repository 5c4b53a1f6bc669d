// Package jobpage makes the viewer's pages for the snapshots of a job: an overview with a row for each file, and each file's own page.
//
// It keeps no snapshot. A file is read once for the overview, and again whenever its page is made.
package jobpage

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/viewpage"
	"github.com/segalloc/segalloc/snapshot"
)

// A bundle has the pages of at most mostBundled files. After the first, their data must fit in bundleBudget.
const (
	mostBundled  = 16
	bundleBudget = 12 * device.MiB
)

// Job is the report on a job, and the means to read its files again.
type Job struct {
	report  *ranks.Report
	rows    []*row
	open    func(path string) (*snapshot.Snapshot, error)
	options viewpage.Options
}

// row is one file of the job.
type row struct {
	*ranks.Row
	// Number is its place in the report, by which an address names it.
	Number      int
	explanation *analysis.Explanation
	curve       curve
}

// Read explains each snapshot of src, and compares the ranks. The files must be ones that can be read twice.
func Read(ctx context.Context, src rankfiles.Source, o viewpage.Options) (*Job, error) {
	j := &Job{open: src.Open, options: o}
	curves := map[string]map[int]curve{}
	src.Open = func(path string) (*snapshot.Snapshot, error) {
		snap, err := j.open(path)
		if err == nil {
			curves[path] = curvesOf(snap)
		}
		return snap, err
	}
	e, err := ranks.Explain(ctx, src, analysis.ExplainOptions{Device: o.Device, Limit: o.Limit, Request: o.Request})
	if err != nil {
		return nil, err
	}
	j.report = e.Report
	for i, file := range e.Files {
		r := &row{Row: file.Row, Number: i, explanation: file.Explanation}
		if r.Device != nil {
			r.curve = curves[r.Path][*r.Device]
		}
		j.rows = append(j.rows, r)
	}
	return j, nil
}

// Err joins the errors of the files that the overview has no figures for.
func (j *Job) Err() error { return j.report.Err() }

// Paths returns the path of each file, by the number of its row.
func (j *Job) Paths() []string {
	paths := make([]string, len(j.rows))
	for i, r := range j.rows {
		paths[i] = r.Path
	}
	return paths
}

// WriteOverview writes the overview for a server, which must answer the query "?file=N" with [Job.WriteFile].
func (j *Job) WriteOverview(w io.Writer) error {
	overview, err := j.overview(func(r *row) bool { return r.Device != nil }, nil)
	if err != nil {
		return err
	}
	return viewpage.Page{Overview: overview}.Write(w)
}

// WriteFile reads the file of a row again, and writes its page.
func (j *Job) WriteFile(ctx context.Context, w io.Writer, number int) error {
	data, err := j.pack(ctx, j.rows[number], nil) // The file may have been written again since it was explained.
	if err != nil {
		return err
	}
	return viewpage.Page{Files: map[int]viewpage.Data{number: data}}.Write(w)
}

// WriteBundle writes one file with the overview, and with the pages of the files that most want looking at.
func (j *Job) WriteBundle(ctx context.Context, w io.Writer) error {
	wanted := j.byInterest()
	files := map[int]viewpage.Data{}
	var size device.Size
	for _, r := range wanted[:min(len(wanted), mostBundled)] {
		data, err := j.pack(ctx, r, r.explanation)
		if err != nil {
			return err
		}
		size += device.Size(len(data))
		if len(files) > 0 && size > bundleBudget {
			break
		}
		files[r.Number] = data
	}
	var notes []string
	if len(files) < len(wanted) {
		notes = append(notes, fmt.Sprintf("to stay small, this file has the pages of only %d of the %d snapshots; segalloc view without --out serves them all", len(files), len(wanted)))
	}
	overview, err := j.overview(func(r *row) bool { return files[r.Number] != nil }, notes)
	if err != nil {
		return err
	}
	return viewpage.Page{Overview: overview, Files: files}.Write(w)
}

func (j *Job) pack(ctx context.Context, r *row, known *analysis.Explanation) (viewpage.Data, error) {
	snap, err := j.open(r.Path)
	if err != nil {
		return nil, err
	}
	o := j.options
	o.Title = r.Name
	o.Device = r.Device
	data, err := viewpage.Pack(ctx, snap, o, known)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", textfmt.Printable(r.Path), err)
	}
	return data, nil
}

// byInterest returns the rows that have figures. First comes the subject of each finding, then a row to compare
// those with, then the others with which something is wrong, and then the rest. The heavier come earlier.
func (j *Job) byInterest() (ordered []*row) {
	rest := slices.DeleteFunc(slices.Clone(j.rows), func(r *row) bool { return r.Device == nil })
	slices.SortStableFunc(rest, func(x, y *row) int { return compareLoads(y, x) })
	take := func(wanted func(*row) bool) {
		for _, r := range rest {
			if wanted(r) {
				ordered = append(ordered, r)
			}
		}
		rest = slices.DeleteFunc(rest, wanted)
	}
	for _, f := range j.report.Findings[:min(len(j.report.Findings), mostBundled-1)] {
		subject := j.subjectOf(f)
		take(func(r *row) bool { return r == subject })
	}
	if len(rest) > 0 {
		median := rest[len(rest)/2]
		take(func(r *row) bool { return r == median })
	}
	take(func(r *row) bool { return !r.explanation.Sound() })
	return append(ordered, rest...)
}

// subjectOf returns the row that shows a finding best.
func (j *Job) subjectOf(f ranks.Finding) *row {
	named := slices.DeleteFunc(slices.Clone(j.rows), func(r *row) bool { return !slices.Contains(f.Files, r.Path) })
	return slices.MaxFunc(named, func(x, y *row) int {
		if f.Kind == ranks.Growth && x.Growth != y.Growth {
			return cmp.Compare(x.Growth, y.Growth)
		}
		return compareLoads(x, y)
	})
}

func compareLoads(x, y *row) int {
	return cmp.Compare(max(x.PeakAllocated, x.Allocated), max(y.PeakAllocated, y.Allocated))
}

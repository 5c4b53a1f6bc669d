// Package ranks reports on a whole job: a row for each rank's snapshot, which rank failed, grows
// or is heaviest, and what it holds that the others do not.
//
// Each snapshot is reduced to a [Row] and dropped before the next is read. The rows are compared afterwards.
package ranks

import (
	"cmp"
	"context"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Report is what the reports on a job have in common.
type Report struct {
	// Summary is the answer in a few sentences.
	Summary string `json:"summary"`
	// Heaviest is the file with the highest peak. It is nil if all are alike.
	Heaviest *rankfiles.File `json:"heaviest,omitempty"`
	// Findings has failures first, then the heaviest rank, and then the rest.
	Findings []Finding `json:"findings"`
	// Rows is encoded by each kind of report, with what that adds to a row.
	Rows   []*Row            `json:"-"`
	Strays []rankfiles.Stray `json:"passed_over"`
	Notes  []string          `json:"notes"`

	err error
}

// Err joins the errors of the files that the report lacks. It is nil if the report is complete.
func (r *Report) Err() error { return r.err }

// Row is one file. Its figures are those of one device: the one that failed, or else the one with the highest peak.
type Row struct {
	rankfiles.File
	// Error says why the row has no figures.
	Error  string `json:"error,omitempty"`
	Device *int   `json:"device,omitempty"`
	// The peaks are 0 if the file has no trace.
	PeakAllocated device.Size `json:"peak_allocated_bytes,omitempty"`
	PeakReserved  device.Size `json:"peak_reserved_bytes,omitempty"`
	// Growth is how far live memory rose from step to step, on the device where it rose most.
	Growth device.Size `json:"growth_bytes,omitempty"`
	// Allocated and Reserved are as the snapshot was taken.
	Allocated device.Size `json:"-"`
	Reserved  device.Size `json:"-"`

	// peak is the same as last if there is no trace.
	peak, last load
	// failed is the size of the last request that failed, and failures their number.
	failed   device.Size
	failures int
	growth   analysis.Finding
	// risen marks the last file of a rank that holds more in each round, though its own trace shows no growth.
	risen bool
	// elsewhere is the highest peak on the file's other devices.
	elsewhere device.Size
	notes     []string

	summary *analysis.Summary
	ranking *analysis.Ranking
	// asked is the state that ranking describes.
	asked       load
	explanation *analysis.Explanation
}

// load is a device's live memory at one moment.
type load struct {
	bytes device.Size
	held  holdings.Table
}

func (row *Row) traced() bool { return row.PeakAllocated > 0 }

// measurer makes the rows of one job.
type measurer struct {
	// options has the device that was asked for, and how to group blocks.
	options analysis.TopOptions
	owners  holdings.Owners
}

// report reads the job, and compares its rows. finish adds to each row what one kind of report needs.
func (m *measurer) report(ctx context.Context, src rankfiles.Source, finish func(*Row, *snapshot.Snapshot, *analysis.Recording) error) (*Report, error) {
	job, err := rankfiles.Read(ctx, src, func(snap *snapshot.Snapshot) (*Row, error) {
		rec := analysis.NewRecording(snap)
		row, err := m.measure(snap, rec)
		if err != nil {
			return nil, err
		}
		return row, finish(row, snap, rec)
	})
	if err != nil {
		return nil, err
	}
	r := &Report{Strays: job.Strays, err: job.Err()}
	for _, member := range job.Members {
		row := member.Value
		if member.Err != nil {
			row = &Row{Error: member.Err.Error()}
		}
		row.File = member.File
		r.Rows = append(r.Rows, row)
	}
	r.compare()
	r.Notes = append(r.rowNotes(), job.Notes...)
	return r, nil
}

func (m *measurer) measure(snap *snapshot.Snapshot, rec *analysis.Recording) (*Row, error) {
	summary, err := rec.Stats(analysis.StatsOptions{Device: m.options.Device})
	if err != nil {
		return nil, err
	}
	row := &Row{summary: summary}
	if rankfiles.Empty(snap) {
		return row, nil
	}
	main := slices.MaxFunc(summary.Devices, func(x, y analysis.DeviceSummary) int {
		return cmp.Or(cmp.Compare(min(x.Failures, 1), min(y.Failures, 1)), cmp.Compare(analysis.MostLive(&x), analysis.MostLive(&y)))
	})
	row.show(&main)
	row.failures = main.Failures
	row.failed = lastFailure(snap, main.Device)
	for _, d := range summary.Devices {
		if d.Device != main.Device {
			row.elsewhere = max(row.elsewhere, analysis.MostLive(&d))
		}
		growth, err := rec.Growth(d.Device)
		if err != nil {
			return nil, err
		}
		if growth.Bytes > row.Growth {
			row.growth = growth
			row.Growth = growth.Bytes
		}
	}
	_, row.last, err = m.loadAt(rec, row.Device, analysis.AtNow)
	row.peak = row.last
	if err == nil && row.traced() {
		_, row.peak, err = m.loadAt(rec, row.Device, analysis.AtPeak)
	}
	return row, err
}

// show gives the row the figures of a device.
func (row *Row) show(d *analysis.DeviceSummary) {
	row.Device = new(d.Device)
	row.PeakAllocated = d.PeakAllocated
	row.PeakReserved = d.PeakReserved
	row.Allocated = max(d.Allocated, d.TraceEnd)
	row.Reserved = d.Reserved
}

// loadAt returns all the holders of a device at a moment.
func (m *measurer) loadAt(rec *analysis.Recording, ordinal *int, at analysis.When) (*analysis.Ranking, load, error) {
	o := m.options
	o.Device = ordinal
	o.At = at
	o.N = 0
	ranking, err := rec.Top(o)
	if err != nil {
		return nil, load{}, err
	}
	return ranking, load{ranking.Allocated, m.owners.Table(ranking)}, nil
}

func lastFailure(snap *snapshot.Snapshot, ordinal int) (size device.Size) {
	for _, t := range snap.Traces {
		for i := range t.Events {
			if t.Device == ordinal && t.Events[i].Action == trace.OOM {
				size = t.Events[i].Size
			}
		}
	}
	return size
}

// where returns the rows of which something is true.
func where(rows []*Row, keep func(*Row) bool) (kept []*Row) {
	for _, row := range rows {
		if keep(row) {
			kept = append(kept, row)
		}
	}
	return kept
}

// measured returns the rows that have figures.
func (r *Report) measured() []*Row {
	return where(r.Rows, func(row *Row) bool { return row.Device != nil })
}

// empty returns the rows of the snapshots that hold nothing.
func (r *Report) empty() []*Row {
	return where(r.Rows, func(row *Row) bool { return row.Device == nil && row.Error == "" })
}

// describe returns what a sentence calls some rows.
func describe(rows ...*Row) string {
	files := make([]rankfiles.File, len(rows))
	for i, row := range rows {
		files[i] = row.File
	}
	return rankfiles.Describe(files...)
}

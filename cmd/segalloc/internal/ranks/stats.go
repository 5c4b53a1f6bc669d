package ranks

import (
	"context"
	"strconv"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
)

// Summary is [analysis.Summary] for a job.
type Summary struct {
	*Report
	Files []summaryFile `json:"files"`
}

// summaryFile encodes as the report on that file alone, with the fields of its row.
type summaryFile struct {
	*Row
	*analysis.Summary
}

// Stats sums up each snapshot of a job, and compares the ranks.
func Stats(ctx context.Context, src rankfiles.Source, o analysis.StatsOptions) (*Summary, error) {
	m := measurer{options: analysis.TopOptions{Device: o.Device}}
	r, err := m.report(ctx, src, func(row *Row, _ *snapshot.Snapshot, _ *analysis.Recording) error {
		row.notes = row.summary.Notes
		return nil
	})
	if err != nil {
		return nil, err
	}
	s := &Summary{Report: r}
	for _, row := range r.Rows {
		s.Files = append(s.Files, summaryFile{row, row.summary})
	}
	return s, nil
}

// String returns the summary, a row for each file, and the findings.
func (s *Summary) String() string {
	return s.text(
		peakColumn,
		reservedColumn,
		sizeColumn("allocated", func(row *Row) device.Size { return row.Allocated }),
		sizeColumn("reserved", func(row *Row) device.Size { return row.Reserved }),
		growthColumn,
		column{"events", "r", func(row *Row) string { return strconv.Itoa(row.summary.Events) }},
	) + textfmt.Notes(s.Notes)
}

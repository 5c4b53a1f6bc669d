package ranks

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
)

// Ranking is [analysis.Ranking] for a job.
type Ranking struct {
	*Report
	At analysis.When `json:"at"`
	// Inferred says that the groups were worked out for some file that does not record them.
	Inferred bool `json:"inferred"`
	// Holders is what the largest holders have across the files.
	Holders []holdings.Spread `json:"holders"`
	Files   []rankingFile     `json:"files"`

	across  []*Row // the files that Holders is about
	omitted int    // the holders that are not listed
}

// rankingFile encodes as the report on that file alone, with the fields of its row.
type rankingFile struct {
	*Row
	rankingPart
}

// rankingPart is one level deeper than the row, so that a field which both have is encoded once and not dropped.
type rankingPart struct{ *analysis.Ranking }

// Top ranks the holders of each snapshot of a job, and compares the ranks. At the
// failure, the ranks that did not fail are shown at their peak.
func Top(ctx context.Context, src rankfiles.Source, o analysis.TopOptions) (*Ranking, error) {
	o.At = cmp.Or(o.At, analysis.AtNow)
	if o.WholeStacks {
		o.By = cmp.Or(o.By, analysis.ByStack)
	}
	o.By = cmp.Or(o.By, analysis.BySite)
	m := measurer{options: o}
	r, err := m.report(ctx, src, func(row *Row, _ *snapshot.Snapshot, rec *analysis.Recording) error {
		return m.rank(row, rec)
	})
	if err != nil {
		return nil, err
	}
	rows := r.measured()
	if o.At == analysis.AtFailure {
		if !slices.ContainsFunc(rows, func(row *Row) bool { return row.failures > 0 }) {
			return nil, fmt.Errorf("%w: no request failed in any of the files; look at the peak", analysis.ErrLacks)
		}
		if sound := where(rows, func(row *Row) bool { return row.failures == 0 }); len(sound) > 0 {
			r.Notes = append(r.Notes, describe(sound...)+": no request failed, so the holders are those at the peak")
		}
	}
	// The findings so far are about the peak, or without any trace about now.
	if o.At != analysis.AtPeak && slices.ContainsFunc(rows, (*Row).traced) {
		asked := scale{o.At, func(row *Row) load { return row.asked }}
		for _, f := range asked.compareRounds(rows) {
			if !slices.ContainsFunc(r.Findings, f.repeats) {
				r.Findings = append(r.Findings, f)
			}
		}
	}
	t := &Ranking{Report: r, At: o.At}
	t.Inferred = slices.ContainsFunc(rows, func(row *Row) bool { return row.ranking.Inferred })
	t.spread(rows, o.By, o.N)
	for _, row := range r.Rows {
		t.Files = append(t.Files, rankingFile{row, rankingPart{row.ranking}})
	}
	return t, nil
}

// rank gives a row its holders at the moment that was asked for.
func (m *measurer) rank(row *Row, rec *analysis.Recording) error {
	if row.Device == nil {
		return nil
	}
	at := m.options.At
	if at == analysis.AtFailure && row.failures == 0 {
		at = analysis.AtPeak
	}
	ranking, asked, err := m.loadAt(rec, row.Device, at)
	if err != nil {
		return err
	}
	if n := m.options.N; n > 0 && n < len(ranking.Holders) {
		for _, h := range ranking.Holders[n:] {
			ranking.Rest.Bytes += h.Bytes
			ranking.Rest.Blocks += h.Blocks
		}
		ranking.Holders = slices.Clone(ranking.Holders[:n])
	}
	row.ranking = ranking
	row.asked = asked
	row.notes = ranking.Notes
	return nil
}

// spread fills in Holders. It leaves out the files that could not be grouped as asked, unless none could.
func (t *Ranking) spread(rows []*Row, by analysis.Grouping, n int) {
	t.across = where(rows, func(row *Row) bool { return row.ranking.By == by })
	if len(t.across) == 0 {
		t.across = rows
	}
	tables := make([]holdings.Table, len(t.across))
	for i, row := range t.across {
		tables[i] = row.asked.held
	}
	t.Holders = append([]holdings.Spread{}, holdings.Spreads(tables)...)
	if n > 0 && n < len(t.Holders) {
		t.omitted = len(t.Holders) - n
		t.Holders = t.Holders[:n]
	}
}

// String returns the summary, a row for each file, the findings, and a row for each holder.
func (t *Ranking) String() string {
	columns := []column{peakColumn, growthColumn}
	if t.At != analysis.AtPeak {
		columns = append(columns, sizeColumn(analysis.Phrase(t.At), func(row *Row) device.Size { return row.asked.bytes }))
	}
	columns = append(columns, column{"largest holder", "l", largestHolder})
	return t.text(columns...) + t.holdersText() + textfmt.Notes(t.Notes)
}

func largestHolder(row *Row) string {
	r := row.ranking
	switch {
	case len(r.Holders) > 0 && r.Holders[0].Bytes >= r.Unknown.Bytes:
		return fmt.Sprintf("%s: %v", textfmt.Shorten(r.Holders[0].Name, 60), r.Holders[0].Bytes)
	case r.Unknown.Bytes > 0:
		return fmt.Sprintf("%s: %v", analysis.UnknownOwner(r.By).Name, r.Unknown.Bytes)
	}
	return "-"
}

func (t *Ranking) holdersText() string {
	if len(t.Holders) == 0 {
		return ""
	}
	rows := t.across
	across := "the files"
	if len(rows) < len(t.measured()) {
		across = describe(rows...)
	}
	heading := string(rows[0].ranking.By)
	if t.Inferred {
		heading += " (inferred)"
	}
	cells := [][]string{{"least", "median", "most", "most on", heading}}
	for _, h := range t.Holders {
		on := "all"
		if len(h.MostIn) < len(rows) {
			most := make([]*Row, len(h.MostIn))
			for i, index := range h.MostIn {
				most[i] = rows[index]
			}
			on = textfmt.Shorten(describe(most...), 40)
		}
		cells = append(cells, analysis.OwnerRows(h.Owner, textfmt.SizeOrDash(h.Least), textfmt.SizeOrDash(h.Median), h.Most.String(), on)...)
	}
	if t.omitted > 0 {
		cells = append(cells, []string{"", "", "", "", fmt.Sprintf("(%d more)", t.omitted)})
	}
	return "\n" + paragraph("Holders "+analysis.Phrase(t.At)+", across "+across+":") + textfmt.Table("rrrll", cells)
}

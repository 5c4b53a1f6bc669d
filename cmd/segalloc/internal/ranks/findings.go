package ranks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// Kind is a kind of finding.
type Kind string

// The kinds.
const (
	Failure  Kind = "failure"  // A request ran out of memory.
	Outlier  Kind = "outlier"  // A rank holds more than ranks that agree with each other.
	Heaviest Kind = "heaviest" // A rank holds the most, among ranks that all differ or fall into groups.
	Growth   Kind = "growth"   // Live memory rises from step to step.
)

// Finding is something that sets some files apart.
type Finding struct {
	Kind  Kind     `json:"kind"`
	Files []string `json:"files"`
	Ranks []int    `json:"ranks"` // It is empty if the names of the files do not tell them.
	// At is the moment at which an outlier or the heaviest rank was compared.
	At analysis.When `json:"at,omitempty"`
	// Bytes is the request that failed, the excess over the other ranks, or the growth.
	Bytes   device.Size `json:"bytes"`
	Message string      `json:"message"`
	// Holds is what makes up the excess, and Details has a line for each site that grows.
	Holds   []holdings.Excess `json:"holds,omitempty"`
	Details []string          `json:"details,omitempty"`

	rows []*Row
}

// newFinding takes the rest of a sentence whose subject is the rows.
func newFinding(kind Kind, rows []*Row, bytes device.Size, predicate string) Finding {
	f := Finding{Kind: kind, Ranks: []int{}, Bytes: bytes, rows: rows}
	for _, row := range rows {
		f.Files = append(f.Files, row.Path)
		if row.Rank != nil {
			f.Ranks = append(f.Ranks, *row.Rank)
		}
	}
	slices.Sort(f.Ranks)
	subject := describe(rows...)
	if len(f.Ranks) == len(rows) && strings.HasPrefix(subject, "rank") { // A file's name keeps its case.
		subject = "R" + subject[1:]
	}
	f.Message = subject + " " + predicate
	return f
}

// repeats reports whether a finding about one moment says what another says about a different one.
func (f Finding) repeats(other Finding) bool {
	return f.Kind == other.Kind && f.Bytes == other.Bytes && slices.Equal(f.Files, other.Files)
}

// verb returns the form of a regular verb that agrees with the rows.
func verb(rows []*Row, plain string) string {
	if len(rows) == 1 {
		return plain + "s"
	}
	return plain
}

// rounds splits rows into those that were written together. Only these can be compared with each other.
func rounds(rows []*Row) (all [][]*Row) {
	// Beside the ranks of a job, a file without a rank is something else, such as a profiler's trace.
	apart := len(where(rows, func(row *Row) bool { return row.Rank != nil })) > 1
	for i, row := range rows {
		if i == 0 || row.Round != rows[i-1].Round || apart && row.Rank == nil && rows[i-1].Rank != nil {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], row)
	}
	return all
}

// compare fills in the findings, the heaviest file and the summary.
func (r *Report) compare() {
	rows := r.measured()
	var failures, growths []Finding
	for _, round := range rounds(rows) {
		failures = append(failures, failureIn(round)...)
		growths = append(growths, growthIn(round)...)
	}
	growths = append(growths, growthOverRounds(rows)...)

	// The last state of a file without a trace would look light beside the peaks of the others.
	at := analysis.AtNow
	if traced := where(rows, (*Row).traced); len(traced) > 0 {
		at = analysis.AtPeak
		rows = traced
	}
	peaks := scale{at, func(row *Row) load { return row.peak }}
	heavy := peaks.compareRounds(rows)
	if len(rows) > 1 && !peaks.alike(rows) {
		r.Heaviest = &peaks.heaviest(rows).File
	}
	r.Findings = append([]Finding{}, slices.Concat(failures, withoutGrowth(heavy), strongest(growths))...)

	var sentences []string
	if len(heavy) == 0 && len(rows) > 1 {
		sentences = append(sentences, peaks.agreement(rows))
	}
	for i, f := range r.Findings {
		if slices.IndexFunc(r.Findings, func(other Finding) bool { return other.Kind == f.Kind }) == i {
			sentences = append(sentences, f.Message)
		}
	}
	r.Summary = strings.Join(append([]string{r.census()}, sentences...), " ")
}

// census says how many files there are, and how many the report lacks.
func (r *Report) census() string {
	noun := "rank"
	if slices.ContainsFunc(r.Rows, func(row *Row) bool { return row.Rank == nil || row.Round != "" }) {
		noun = "file"
	}
	text := textfmt.Count(len(r.Rows), noun)
	if lacking := where(r.Rows, func(row *Row) bool { return row.Error != "" }); len(lacking) > 0 {
		text += ", with no figures for " + describe(lacking...)
	}
	return text + "."
}

// withoutGrowth drops the outliers after the first whose growth is nearly all that sets them apart, since that has a finding of its own.
func withoutGrowth(heavy []Finding) (kept []Finding) {
	for i, f := range heavy {
		if i == 0 || slices.ContainsFunc(f.rows, func(row *Row) bool { return row.Growth < f.Bytes-f.Bytes/4 }) {
			kept = append(kept, f)
		}
	}
	return kept
}

// strongest keeps one finding about the same ranks from all the rounds, and puts the largest first.
func strongest(all []Finding) (kept []Finding) {
	slices.SortStableFunc(all, func(x, y Finding) int { return cmp.Compare(y.Bytes, x.Bytes) })
	for _, f := range all {
		if len(f.Ranks) == 0 || !slices.ContainsFunc(kept, func(k Finding) bool { return slices.Equal(k.Ranks, f.Ranks) }) {
			kept = append(kept, f)
		}
	}
	return kept
}

func failureIn(round []*Row) []Finding {
	failed := where(round, func(row *Row) bool { return row.failures > 0 })
	if len(failed) == 0 {
		return nil
	}
	request, largest := sizeRange(failed, func(row *Row) device.Size { return row.failed })
	return []Finding{newFinding(Failure, failed, largest, "ran out of memory, asking for "+request+".")}
}

func growthIn(round []*Row) []Finding {
	growing := where(round, func(row *Row) bool { return row.Growth > 0 })
	if len(growing) == 0 {
		return nil
	}
	amount, most := sizeRange(growing, func(row *Row) device.Size { return row.Growth })
	worst := where(growing, func(row *Row) bool { return row.Growth == most })
	predicate := verb(growing, "grow") + " from step to step, by " + amount + " over the trace"
	if len(growing) > 1 && len(growing) == len(round) {
		predicate = "all " + predicate
	}
	if len(worst) < len(growing) {
		predicate += "; " + describe(worst...) + " the most"
	}
	f := newFinding(Growth, growing, most, predicate+".")
	f.Details = append([]string{worst[0].growth.Message}, worst[0].growth.Details...)
	return []Finding{f}
}

// leastRounds is how many files of a rank must each hold more than the last. Two may differ by the set-up alone.
const leastRounds = 3

// growthOverRounds finds and marks the ranks whose live memory rises from each dump to the next, which a short trace does not show.
func growthOverRounds(rows []*Row) []Finding {
	history := map[int][]*Row{}
	stepped := where(rows, func(row *Row) bool { return row.CountsSteps() })
	for _, row := range stepped {
		history[*row.Rank] = append(history[*row.Rank], row)
	}
	first := func(row *Row) *Row { return history[*row.Rank][0] }
	growing := where(stepped, func(row *Row) bool {
		dumps := history[*row.Rank]
		return row == dumps[len(dumps)-1] && row.Growth == 0 && rises(dumps)
	})
	if len(growing) == 0 {
		return nil
	}
	for _, row := range growing {
		row.risen = true
	}
	amount, most := sizeRange(growing, func(row *Row) device.Size { return row.last.bytes - first(row).last.bytes })
	worst := where(growing, func(row *Row) bool { return row.last.bytes-first(row).last.bytes == most })[0]
	predicate := fmt.Sprintf("%s from dump to dump, by %s since %s.", verb(growing, "grow"), amount, first(worst).Round)
	f := newFinding(Growth, growing, most, predicate)
	f.Holds = holdings.Main(worst.last.held.Beyond(first(worst).last.held))
	return []Finding{f}
}

func rises(dumps []*Row) bool {
	for i := 1; i < len(dumps); i++ {
		if dumps[i].last.bytes <= dumps[i-1].last.bytes {
			return false
		}
	}
	last := dumps[len(dumps)-1].last.bytes
	return len(dumps) >= leastRounds && last-dumps[0].last.bytes > negligible(last)
}

// sizeRange returns "2 GiB", or "1 GiB to 2 GiB", and the largest size.
func sizeRange(rows []*Row, size func(*Row) device.Size) (string, device.Size) {
	sizes := make([]device.Size, len(rows))
	for i, row := range rows {
		sizes[i] = size(row)
	}
	least := slices.Min(sizes).String()
	most := slices.Max(sizes)
	if least == most.String() {
		return least, most
	}
	return least + " to " + most.String(), most
}

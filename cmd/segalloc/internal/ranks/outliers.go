package ranks

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
)

// Ranks may differ for good reasons: their batches vary, or they are the stages of a pipeline. So the
// ranks are sorted by their bytes and split into levels at the gaps that are far wider than most. The
// levels that have many ranks are the usual ones. A rank on any other level is an outlier if it holds
// clearly more than the usual level whose holders are most like its own.
const (
	// A difference of up to this part of a rank's memory is no difference.
	partNegligible = 200
	// A gap starts a new level if it is this many times the median gap.
	wideGap = 8
	// With fewer ranks on each level, a stage that has lost a rank to an outlier would look like one itself.
	leastOnSeveralLevels = 3
)

func negligible(bytes device.Size) device.Size { return bytes / partNegligible }

// scale is a moment at which ranks are compared.
type scale struct {
	at   analysis.When
	load func(*Row) load
}

func (s scale) bytes(row *Row) device.Size { return s.load(row).bytes }

func (s scale) sizes(rows []*Row) []device.Size {
	sizes := make([]device.Size, len(rows))
	for i, row := range rows {
		sizes[i] = s.bytes(row)
	}
	return sizes
}

func (s scale) order(x, y *Row) int { return cmp.Compare(s.bytes(x), s.bytes(y)) }

func (s scale) heaviest(rows []*Row) *Row { return slices.MaxFunc(rows, s.order) }

func (s scale) alike(rows []*Row) bool {
	sizes := s.sizes(rows)
	return slices.Max(sizes)-slices.Min(sizes) <= negligible(slices.Max(sizes))
}

// compareRounds returns the heaviest rank of the heaviest round whose ranks differ, and then the outliers of every round.
func (s scale) compareRounds(rows []*Row) []Finding {
	all := rounds(rows)
	slices.Reverse(all) // Of equal rounds, the latest is shown.
	slices.SortStableFunc(all, func(x, y []*Row) int { return s.order(s.heaviest(y), s.heaviest(x)) })
	var findings []Finding
	for _, round := range all {
		earlier := findings
		for _, f := range s.compare(round) {
			known := slices.ContainsFunc(earlier, func(other Finding) bool { return slices.Equal(other.Ranks, f.Ranks) })
			if len(earlier) == 0 || f.Kind == Outlier && !known {
				findings = append(findings, f)
			}
		}
	}
	return findings
}

// compare returns a finding about the heaviest rank, and then those about other outliers. It returns nothing if the ranks are alike.
func (s scale) compare(rows []*Row) []Finding {
	if s.alike(rows) {
		return nil
	}
	levels := s.levels(rows)
	usual := usualLevels(levels, len(rows))
	var findings []Finding
	for _, level := range slices.Backward(levels) {
		if len(usual) == 0 || slices.ContainsFunc(usual, func(u []*Row) bool { return u[0] == level[0] }) {
			continue
		}
		if f, found := s.outlier(level, usual); found {
			findings = append(findings, f)
		}
	}
	if len(findings) == 0 || !slices.Contains(findings[0].rows, s.heaviest(rows)) {
		findings = slices.Insert(findings, 0, s.heaviestOf(rows, usual))
	}
	return findings
}

// levels returns the rows in groups, with the lightest row and the lightest group first.
func (s scale) levels(rows []*Row) [][]*Row {
	sorted := slices.SortedStableFunc(slices.Values(rows), s.order)
	gaps := make([]device.Size, len(sorted)-1)
	for i := range gaps {
		gaps[i] = s.bytes(sorted[i+1]) - s.bytes(sorted[i])
	}
	usualGap := holdings.Median(gaps)
	levels := [][]*Row{{sorted[0]}}
	for i, gap := range gaps {
		if gap/wideGap >= usualGap && gap > negligible(s.bytes(sorted[i+1])) {
			levels = append(levels, nil)
		}
		levels[len(levels)-1] = append(levels[len(levels)-1], sorted[i+1])
	}
	return levels
}

// usualLevels returns the levels with over half as many ranks as the fullest, if most of the ranks are on them.
func usualLevels(levels [][]*Row, ranks int) (usual [][]*Row) {
	fullest := len(slices.MaxFunc(levels, func(x, y []*Row) int { return cmp.Compare(len(x), len(y)) }))
	covered := 0
	for _, level := range levels {
		if 2*len(level) > fullest {
			usual = append(usual, level)
			covered += len(level)
		}
	}
	if 2*covered <= ranks || len(usual) > 1 && fullest < leastOnSeveralLevels && covered < ranks {
		return nil
	}
	return usual
}

// outlier compares a level with the usual one that it is most like.
func (s scale) outlier(level []*Row, usual [][]*Row) (Finding, bool) {
	top := level[len(level)-1]
	distance := func(peers []*Row) device.Size {
		return holdings.Distance(s.load(top).held, s.load(peers[len(peers)/2]).held)
	}
	peers := slices.MinFunc(usual, func(x, y []*Row) int { return cmp.Compare(distance(x), distance(y)) })
	low := s.bytes(peers[0])
	high := s.bytes(peers[len(peers)-1])
	if s.bytes(level[0])-high <= high-low {
		return Finding{}, false
	}
	return s.above(Outlier, level, peers), true
}

// heaviestOf describes ranks of which the heaviest is no outlier.
func (s scale) heaviestOf(rows []*Row, usual [][]*Row) Finding {
	most := s.bytes(s.heaviest(rows))
	isTop := func(row *Row) bool { return most-s.bytes(row) <= negligible(most) }
	if len(usual) > 1 && slices.Contains(usual[len(usual)-1], s.heaviest(rows)) {
		isTop = func(row *Row) bool { return slices.Contains(usual[len(usual)-1], row) }
	}
	peers := where(rows, func(row *Row) bool { return !isTop(row) })
	if steady := where(peers, func(row *Row) bool { return row.Growth == 0 }); len(steady) > 0 {
		peers = steady // A rank that grows is no measure of what is usual.
	}
	f := s.above(Heaviest, where(rows, isTop), peers)
	switch {
	case len(usual) > 1 && inStages(rows, usual):
		f.Message += fmt.Sprintf(" The ranks fall into %d groups of neighbours, as the stages of a pipeline do.", len(usual))
	case len(usual) > 1:
		f.Message += fmt.Sprintf(" The ranks fall into %d groups.", len(usual))
	case s.alike(peers):
	case rows[0].Rank != nil && slices.IsSortedFunc(rows, func(x, y *Row) int { return s.order(y, x) }):
		f.Message += " Each rank has less than the one before, as the stages of a pipeline do."
	default:
		f.Message += " The others differ among themselves too."
	}
	return f
}

// inStages reports whether each level is a run of ranks, apart from the ranks that are on none of them.
func inStages(rows []*Row, levels [][]*Row) bool {
	var order []int
	for _, row := range rows {
		if i := slices.IndexFunc(levels, func(level []*Row) bool { return slices.Contains(level, row) }); i >= 0 {
			order = append(order, i)
		}
	}
	return rows[0].Rank != nil && len(slices.Compact(order)) == len(levels)
}

// above says how far some rows are above the median of their peers, and what the heaviest of them holds that the peers do not.
func (s scale) above(kind Kind, rows, peers []*Row) Finding {
	usual := holdings.Median(s.sizes(peers))
	amount, _ := sizeRange(rows, s.bytes)
	excess, most := sizeRange(rows, func(row *Row) device.Size { return s.bytes(row) - usual })
	whom := describe(peers...)
	if !s.alike(peers) {
		whom = "the median of " + whom
	}
	f := newFinding(kind, rows, most, fmt.Sprintf("%s, which is %s above %s.", s.phrase(rows, amount), excess, whom))
	f.At = s.at
	tables := make([]holdings.Table, len(peers))
	for i, peer := range peers {
		tables[i] = s.load(peer).held
	}
	f.Holds = holdings.Main(s.load(s.heaviest(rows)).held.Beyond(tables...))
	return f
}

// phrase says that some rows have an amount at the scale's moment.
func (s scale) phrase(rows []*Row, amount string) string {
	if s.at == analysis.AtPeak {
		return verb(rows, "peak") + " at " + amount
	}
	return verb(rows, "hold") + " " + amount + " " + analysis.Phrase(s.at)
}

// agreement is the sentence about ranks that do not differ.
func (s scale) agreement(rows []*Row) string {
	amount, _ := sizeRange(rows, s.bytes)
	if !s.alike(rows) {
		return "No file stands out among those that were written with it, and they " + s.phrase(rows, amount) + "."
	}
	return "They are alike, and " + s.phrase(rows, amount) + "."
}

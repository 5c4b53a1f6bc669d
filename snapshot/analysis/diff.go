package analysis

import (
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// DiffOptions are the choices for [Diff].
type DiffOptions struct {
	// Device is an ordinal that both snapshots have. If it is nil, all devices count together where both moments
	// are now. Otherwise each snapshot counts the device that [Top] would choose, since a moment belongs to one device.
	Device *int
	// At is the moment of the second snapshot, AtNow if empty. From is that of the first, the same as At if empty.
	At, From When
	By       Grouping // ByStack if empty
	// N is the most groups to list that grew, and the most that shrank; or 0 for all.
	N int
	// Skip and WholeStacks are as in [TopOptions].
	Skip        []string
	WholeStacks bool
}

// Diff says what grew and what shrank from one snapshot to another.
//
// Stacks are matched by function, file and line, and blocks never by address, so the two snapshots may come from
// different runs or ranks of the same source. The match ignores plain C frames, such as the interpreter's,
// and the process and cell numbers in the paths of notebooks and generated code.
func Diff(before, after *snapshot.Snapshot, o DiffOptions) (*Difference, error) {
	return analysis.Diff(before, after, analysis.DiffOptions(o))
}

// Difference is the result of [Diff]: the Totals Before and After, and the groups that Grew and Shrank.
type Difference = analysis.Difference

// Totals is the memory of a snapshot, or a change in it.
type Totals = analysis.Totals

// Change is an Owner, with its Amount Before and After.
type Change = analysis.Change

// Package analysis answers questions about a snapshot, segalloc's or PyTorch's: how much memory there is ([Stats]),
// who holds it ([Top]), what each step takes ([Steps]), what grew ([Diff]), and why it ran out ([Explain]).
//
// Each function returns the report that the segalloc command of the same name prints. A report encodes as that
// command's JSON. Its String method gives the text for people, in which control characters from the file are
// escaped; its fields have them as they are.
//
// The reports' types are aliases, since the command and the viewer share them. To list the fields of one, run, for example,
//
//	go doc github.com/segalloc/segalloc/internal/analysis Explanation
package analysis

import "github.com/segalloc/segalloc/internal/analysis"

// ErrLacks means that a snapshot does not hold what a report needs. The error says how to record it.
var ErrLacks = analysis.ErrLacks

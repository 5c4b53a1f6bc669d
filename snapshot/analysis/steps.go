package analysis

import (
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

// StepsOptions are the choices for [Steps].
type StepsOptions struct {
	// Device is an ordinal, or nil for the one that failed, or else the busiest.
	Device *int
	// N is the most steps that the text shows, or 0 for all: the first, the last, and the one with the highest peak.
	N int
}

// Steps measures each step of the program's loop. It returns [ErrLacks] if the snapshot has no trace, or shows no loop.
//
// The steps are those that annotations mark, such as ProfilerStep#3, record_function("step") or the end of
// Optimizer.step. Without marks they are inferred from what recurs in the trace, and a note says so.
func Steps(snap *snapshot.Snapshot, o StepsOptions) (*StepTable, error) {
	return analysis.Steps(snap, analysis.StepsOptions(o))
}

// StepTable is the result of [Steps]: the Steps, and what came Before the first and After the last.
type StepTable = analysis.StepTable

// Step is one step: the bytes that were allocated at its Start, Peak and End, and the calls that it made.
type Step = analysis.Step

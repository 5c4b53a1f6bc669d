// Package schema maps PyTorch's snapshot schema to the data model, and back.
//
// Package snapfile is its public face. It is apart from snapfile so that a program
// which only writes snapshots does not link the readers of every other format.
package schema

import (
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/internal/format/budget"
	"github.com/segalloc/segalloc/internal/format/tree"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/trace"
)

// Why a sound document is refused.
var (
	ErrNotSnapshot = errors.New("not a memory snapshot")
	ErrVersion     = errors.New("written by a newer segalloc")
)

// NewDoc returns an empty document to decode a snapshot into. [Read] takes no other.
func NewDoc(b *budget.Budget) *tree.Doc { return tree.New(b, keyNames[:]...) }

// Read returns the snapshot that root describes.
func Read(doc *tree.Doc, root tree.Value) (*snapshot.Snapshot, error) {
	w := newWalker(doc)
	snap := w.snapshot(root)
	if w.err == nil {
		w.fail(Check(snap))
	}
	switch {
	case w.err == nil:
		noteUnknownActions(snap)
		return snap, nil
	case errors.Is(w.err, budget.ErrLimit) || errors.Is(w.err, ErrVersion):
		return nil, w.err
	default:
		return nil, fmt.Errorf("%w: %w", ErrNotSnapshot, w.err)
	}
}

// noteUnknownActions warns of the first event that has a size and an action of a later PyTorch, or a misspelt one.
// The analyses pass over such events, and their figures may be wrong for it.
func noteUnknownActions(snap *snapshot.Snapshot) {
	for _, t := range snap.Traces {
		for i := range t.Events {
			e := &t.Events[i]
			if e.Action != trace.Unknown || e.Size == 0 || e.Recorded == nil {
				continue
			}
			note := fmt.Sprintf("events with an unknown action, such as %+.40q, are passed over, so the figures of the trace may be wrong", e.Recorded.Action)
			if !slices.Contains(snap.Notes, note) { // A conversion has it already.
				snap.Notes = append(snap.Notes, note)
			}
			return
		}
	}
}

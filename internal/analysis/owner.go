package analysis

import (
	"github.com/segalloc/segalloc/internal/site"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/trace"
)

// OwnerKey is equal for the owners in two reports if they stand for the same code, label or size, even in different processes.
func OwnerKey(o Owner) string {
	if o.Site == nil {
		return o.Name
	}
	stack := make([]trace.Frame, len(o.Stack))
	for i, c := range o.Stack {
		stack[i] = c.frame()
	}
	return site.Key(o.Site.frame(), stack)
}

func (c Call) frame() trace.Frame {
	return trace.Frame{Function: c.Function, File: c.File, Line: c.Line}
}

// OwnerRows returns a row of a table that has the cells and then the owner's name, and a row for each frame that is shown of its stack.
func OwnerRows(o Owner, cells ...string) [][]string {
	rows := [][]string{append(cells, textfmt.Shorten(o.Name, 160))}
	for _, line := range o.context {
		rows = append(rows, append(make([]string, len(cells)), "  "+line))
	}
	return rows
}

// UnknownOwner returns what stands for the owner of the blocks that lack what a grouping goes by.
func UnknownOwner(by Grouping) Owner {
	switch by {
	case ByLabel:
		return Owner{Name: "(no label)"}
	case ByCategory:
		return Owner{Name: "(cannot be told)"}
	case ByPhase:
		return Owner{Name: "(in no phase)"}
	default:
		return Owner{Name: "(no stack)"}
	}
}

// Package site finds the frame of a stack that is the user's, and not a framework's.
package site

import (
	"slices"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// Index returns the position of the innermost frame that is the user's, or else
// of the one that says most. It is -1 if there are no frames.
func Index(s *trace.Stack) int {
	frames := s.Frames()
	if i := slices.IndexFunc(frames, func(f trace.Frame) bool {
		return f.Line > 0 && !strings.Contains(f.File, "site-packages")
	}); i >= 0 {
		return i
	}
	return min(len(frames), 1) - 1
}

// Name says in a few words where a block comes from: its frame, its label, or both.
// It is empty if neither is known. The text is the file's, and may hold control characters.
func Name(s *trace.Stack, label string) string {
	var parts []string
	if label != "" {
		parts = append(parts, "["+label+"]")
	}
	if i := Index(s); i >= 0 {
		parts = append(parts, s.Frames()[i].String())
	}
	return strings.Join(parts, " ")
}

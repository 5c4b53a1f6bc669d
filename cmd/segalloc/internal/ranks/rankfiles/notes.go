package rankfiles

import (
	"fmt"
	"regexp"
	"slices"
)

// Notes gathers the notes on a job's files, so that what many ranks have in common is said once. The zero Notes is ready for use.
type Notes struct {
	kinds []*noteKind
}

// noteKind is the notes that differ only in their figures.
type noteKind struct {
	pattern string
	first   string
	differ  bool
	files   []File
}

var figure = regexp.MustCompile(`\d[\d.]*( [KMGT]?i?B)?`)

// Add notes something of a file, in clauses without a full stop.
func (n *Notes) Add(f File, notes ...string) {
	for _, note := range notes {
		pattern := figure.ReplaceAllString(note, "")
		i := slices.IndexFunc(n.kinds, func(k *noteKind) bool { return k.pattern == pattern })
		if i < 0 {
			i = len(n.kinds)
			n.kinds = append(n.kinds, &noteKind{pattern: pattern, first: note})
		}
		if k := n.kinds[i]; !slices.Contains(k.files, f) {
			k.files = append(k.files, f)
			k.differ = k.differ || note != k.first
		}
	}
}

// Merged returns the notes, each after the files that it is about. It is never nil.
func (n *Notes) Merged() []string {
	notes := []string{}
	for _, k := range n.kinds {
		if k.differ {
			notes = append(notes, fmt.Sprintf("%s: %s; likewise %s", Describe(k.files[0]), k.first, Describe(k.files[1:]...)))
		} else {
			notes = append(notes, Describe(k.files...)+": "+k.first)
		}
	}
	return notes
}

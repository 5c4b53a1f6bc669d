// Package site finds the frame of a stack that is the user's, and not a framework's.
//
// A file does not say whose a frame is, so each is ranked by its path and its name. The
// site is the innermost frame of the highest rank: the user's own if there is one, and
// else what says most, such as a line of transformers or the node of a backward pass.
package site

import (
	"slices"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// rank is how much a frame says about who wanted the memory.
type rank uint8

const (
	plumbing    rank = iota // the unwinder, the allocator, the interpreter's C code
	torchNative             // the rest of PyTorch's C++
	standard                // a language's runtime and standard library, and what only launches or wraps
	operator                // an ATen operator
	ownNative               // C++ that is not PyTorch's
	backward                // a node of the autograd graph
	framework               // PyTorch's Python, and this module
	generated               // code that a compiler wrote at run time
	library                 // any other installed package
	user
)

// Index returns the position of the innermost frame that is the user's, or else
// of the one that says most. It is -1 if there are no frames.
func Index(s *trace.Stack) int { return Skip(nil).Index(s) }

// Name says in a few words where a block comes from: its frame, its label, or both.
// It is empty if neither is known. The text is the file's, and may hold control characters.
func Name(s *trace.Stack, label string) string {
	var parts []string
	if label != "" {
		parts = append(parts, "["+label+"]")
	}
	if i := Index(s); i >= 0 {
		parts = append(parts, Describe(s.Frames()[i]))
	}
	return strings.Join(parts, " ")
}

// Skip names more code as framework: the frames whose file or function contains one of
// these texts. In a file's name, / and \ are the same.
type Skip []string

// Index is the package's [Index], with these frames passed over if there are others.
func (skip Skip) Index(s *trace.Stack) int {
	frames := s.Frames()
	best, top := -1, plumbing
	// Most stacks are settled without a look at their C++ names, which are many and long.
	for _, wanted := range []bool{false, true} {
		for i, f := range frames {
			if IsNative(f) != wanted {
				continue
			}
			// An operator calls others, and the outermost is the one that the program asked for.
			if r := skip.rank(f); best < 0 || r > top || r == operator && top == operator {
				best, top = i, r
			}
			if top == user {
				return best
			}
		}
		if top >= framework {
			break
		}
	}
	if top == plumbing { // the outermost that has a name, since the innermost is the unwinder
		for i, f := range slices.Backward(frames) {
			if f.Function != "" && f.Function != unknownFile {
				return i
			}
		}
	}
	return best
}

func (skip Skip) rank(f trace.Frame) rank {
	var r rank
	switch {
	case isGo(f):
		r = rankGo(f)
	case IsNative(f):
		r = rankNative(f.Function)
	default:
		r = rankPython(f)
	}
	if slices.ContainsFunc(skip, func(text string) bool {
		return text != "" && (strings.Contains(f.Function, text) || strings.Contains(slashed(f.File), slashed(text)))
	}) {
		return min(r, standard)
	}
	return r
}

// IsUsers reports whether f is the user's own code.
func (skip Skip) IsUsers(f trace.Frame) bool { return !IsNative(f) && skip.rank(f) == user }

// Callers returns the user's frames that led to frame i, innermost first.
func (skip Skip) Callers(s *trace.Stack, i int) (callers []trace.Frame) {
	for _, f := range s.Frames()[i+1:] {
		if skip.IsUsers(f) {
			callers = append(callers, f)
		}
	}
	return callers
}

// Callee returns the position of the frame that says best what frame i was doing: the innermost
// of Python or Go below it, or else the operator that it called. It is -1 if there is neither.
func Callee(s *trace.Stack, i int) int {
	found := -1
	for j, f := range s.Frames()[:i] {
		if !IsNative(f) {
			return j
		} else if rankNative(f.Function) == operator {
			found = j
		}
	}
	return found
}

// Telling returns the frames of s without the C++ that every allocation goes through. The site is among them.
func Telling(s *trace.Stack) (frames []trace.Frame) {
	at := Index(s)
	for i, f := range s.Frames() {
		if i == at || !IsNative(f) || rankNative(f.Function) >= operator {
			frames = append(frames, f)
		}
	}
	return frames
}

func slashed(path string) string { return strings.ReplaceAll(path, `\`, "/") }

// setOf returns the set of the words of list.
func setOf(list string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(list) {
		set[word] = true
	}
	return set
}

package site

import (
	"cmp"
	"fmt"
	"path"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/trace"
)

// The most characters that a description gives to each part.
const (
	maxFunction = 60
	maxFile     = 44
)

// Describe formats f for a line of text, as in "forward (torch/nn/modules/linear.py:134)".
// Long names and paths are shortened. It may hold control characters.
func Describe(f trace.Frame) string {
	name, file := textfmt.Shorten(shortFunction(f), maxFunction), shortFile(f.File)
	switch {
	case file == "" || file == unknownFile:
		return name
	case f.Line <= 0:
		return fmt.Sprintf("%s (%s)", name, file)
	}
	return fmt.Sprintf("%s (%s:%d)", name, file, f.Line)
}

// Qualified returns a name for f's function that other functions are unlikely to have. Those of
// Go and C++ hold their package or namespace. Python's get their file, as in "linear.py:forward".
func Qualified(f trace.Frame) string {
	switch {
	case isGo(f) && f.Function != "":
		return f.Function
	case IsNative(f):
		return shortFunction(f)
	}
	dir, file := path.Split(slashed(f.File))
	if file == "__init__.py" && dir != "" {
		file = path.Base(dir) + "/" + file
	}
	return file + ":" + shortFunction(f)
}

// shortFunction returns the name of f's function, without the parameters of C++ or the directories of Go. It is never empty.
func shortFunction(f trace.Frame) string {
	short := f.Function
	switch {
	case isGo(f):
		short = shortGo(f.Function)
	case IsNative(f) && strings.ContainsAny(f.Function, ":("):
		short = shortNative(f.Function)
	}
	return cmp.Or(short, f.Function, unknownFile)
}

// shortFile keeps the end of a path, which is what tells it from the others.
func shortFile(file string) string {
	if inside, ok := installed(slashed(file)); ok && inside != "" {
		file = file[len(file)-len(inside):]
	}
	const gap = "..."
	for rest := file; len(file) > maxFile; {
		i := strings.IndexAny(rest[1:], `/\`)
		if i < 0 {
			return textfmt.Shorten(file, 2*maxFile)
		}
		rest = rest[1+i:]
		file = gap + rest
	}
	return file
}

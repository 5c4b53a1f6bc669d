package site

import (
	"reflect"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// module is this module's path.
var module = strings.TrimSuffix(reflect.TypeFor[trace.Frame]().PkgPath(), "/trace")

// goRoots is how the paths of Go's own packages begin. A user's module need not have a dot in its path either.
var goRoots = setOf(`archive bufio bytes cmp compress container context crypto database debug encoding errors expvar flag fmt go hash
	html image index internal io iter log maps math mime net os path plugin reflect regexp runtime slices sort strconv strings
	sync syscall testing text time unicode unique weak`)

func isGo(f trace.Frame) bool {
	return strings.HasSuffix(f.File, ".go") || strings.HasSuffix(f.File, ".s") && strings.Contains(f.Function, ".")
}

func rankGo(f trace.Frame) rank {
	root := f.Function[:max(strings.IndexAny(f.Function, "/"), 0)]
	if root == "" || strings.Contains(root, "[") {
		root, _, _ = strings.Cut(f.Function, ".")
	}
	inside, ours := strings.CutPrefix(f.Function, module)
	switch {
	case goRoots[root]:
		return standard
	case strings.HasSuffix(f.File, "_test.go"), ours && strings.HasPrefix(inside, "/examples/"):
		return user
	case ours && hasAnyPrefix(inside, "/", "."), strings.HasSuffix(f.File, "/cmd/segalloc/main.go"):
		return framework
	case root != "main" && containsAny(f.File, "@v", "/vendor/"): // the module cache, with or without -trimpath
		return library
	}
	return user
}

// shortGo drops the directories from the name of a function.
func shortGo(function string) string {
	path, _, _ := strings.Cut(function, "[")
	return function[strings.LastIndex(path, "/")+1:]
}

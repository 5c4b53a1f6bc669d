package site

import (
	"path"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// unknownFile is what PyTorch's symbolizer says when it does not know.
const unknownFile = "??"

// plugIn is the Python package and the C++ namespace of segalloc's plug-in for PyTorch.
const plugIn = "segalloc_torch"

// The namespaces of PyTorch, and of what it is built with.
var torchSpaces = setOf("at c10 c10d torch caffe2 cub at_cuda_detail thrust cudnn_frontend")

// IsNative reports whether f is of C or C++.
func IsNative(f trace.Frame) bool {
	switch path.Ext(f.File) {
	case ".py", ".go":
		return false
	case ".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".cu", ".cuh", ".tcc", ".inc", ".S", ".o", ".so", ".dll", ".pyd":
		return true
	}
	return !isGo(f) && !strings.HasPrefix(f.File, "<") &&
		(f.Line <= 0 || f.File == "" || f.File == unknownFile || strings.Contains(f.File, ".so.") || strings.Contains(f.Function, "::"))
}

func rankNative(function string) rank {
	if !strings.ContainsAny(function, ":(") && function != "main" {
		return plumbing
	}
	name := shortNative(function)
	space, _, _ := strings.Cut(name, "::")
	switch {
	case containsAny(name, "unwind", "CapturedTraceback", "CachingAllocator", "gather_with_cpp", "torch::cuda::gather"),
		space == "std", space == "pybind11", space == plugIn, hasAnyPrefix(space, "_", plugIn+"_"), name == "":
		return plumbing
	case strings.HasPrefix(name, "torch::autograd::") && strings.HasSuffix(name, "::apply"),
		strings.HasPrefix(name, "autograd::engine::evaluate_function"): // as the profiler names a node
		return backward
	case strings.HasPrefix(name, "at::_ops::") && strings.HasSuffix(name, "::call"), space == "aten":
		return operator
	case torchSpaces[space], hasAnyPrefix(name, "THP", "THC"):
		return torchNative
	}
	return ownNative
}

// shortNative returns a C++ function's qualified name, without its result, template arguments and parameters.
func shortNative(function string) string {
	function = strings.ReplaceAll(function, "(anonymous namespace)::", "")
	var name []byte
	depth := 0
	for i := range len(function) {
		switch c := function[i]; {
		case depth == 0 && strings.HasPrefix(function[i:], "operator") && (i == 0 || function[i-1] == ':'):
			if rest := function[i:]; !strings.HasPrefix(rest, "operator()") { // whose signs are not brackets
				sign, _, _ := strings.Cut(rest, "(")
				return string(name) + sign
			}
			return string(name) + "operator()"
		case c == '<':
			depth++
		case c == '>' && depth > 0:
			depth--
		case depth > 0:
		case c == '(':
			return string(name)
		case c == ' ':
			name = name[:0]
		default:
			name = append(name, c)
		}
	}
	return string(name)
}

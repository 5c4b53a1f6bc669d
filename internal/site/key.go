package site

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/segalloc/segalloc/trace"
)

// Key is equal for two stacks that stand for the same code, even in different processes. It is made of
// the function, file and line of the site and of the given frames, which may be none.
func Key(site trace.Frame, frames []trace.Frame) string {
	key := appendFrame(nil, site)
	for _, f := range frames {
		if !incidental(f) {
			key = appendFrame(key, f)
		}
	}
	return string(key)
}

func appendFrame(key []byte, f trace.Frame) []byte {
	return fmt.Appendf(key, "\x00%s\x00%s\x00%d", f.Function, MaskPerProcess(f.File), f.Line)
}

// incidental reports whether f may differ between two runs of the same line. The interpreter's own
// C frames do, as it specialises hot code, and so do those that have an address and no name.
func incidental(f trace.Frame) bool { return IsNative(f) && !strings.ContainsAny(f.Function, ":(") }

var perProcess = regexp.MustCompile(`ipykernel_\d+|<ipython-input-\d+|<eval_with_key>\.\d+|torchinductor_[^/\\]+`)

// MaskPerProcess puts a star for each part of a path that differs between two runs of a notebook or of a compiled model.
func MaskPerProcess(path string) string {
	if !containsAny(path, "ipy", "<eval", "inductor") { // This spares most paths the slower match.
		return path
	}
	return perProcess.ReplaceAllString(path, "*")
}

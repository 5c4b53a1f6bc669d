// Package text turns a file's bytes into UTF-8. It is apart from package input so
// that a program which only writes files does not depend on golang.org/x/text.
package text

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/segalloc/segalloc/internal/format/input"
)

// Decode returns a window on the text of in, in UTF-8 and without its byte-order mark.
func Decode(in *input.Window) *input.Window {
	return input.New(transform.NewReader(in, unicode.BOMOverride(transform.Nop)))
}

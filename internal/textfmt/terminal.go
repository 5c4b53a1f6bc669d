package textfmt

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// PrintableLines is [Printable] for a message of several lines: it keeps the line feeds, and the tabs that indent them.
func PrintableLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		rest := strings.TrimLeft(line, "\t")
		lines[i] = line[:len(line)-len(rest)] + Printable(rest)
	}
	return strings.Join(lines, "\n")
}

// AppendPrintableJSON appends some JSON to dst, with the same meaning and nothing that a terminal might obey.
// Encoders escape the controls below the space, but leave DEL, the C1 controls and the bidi overrides as they are.
func AppendPrintableJSON(dst, text []byte) []byte {
	plain := 0 // where the text that needs no escape began
	for i := 0; i < len(text); {
		if text[i] < 0x7f {
			i++
			continue
		}
		r, n := utf8.DecodeRune(text[i:])
		if r == utf8.RuneError || !strconv.IsPrint(r) {
			dst, plain = append(dst, text[plain:i]...), i+n
			for _, unit := range utf16.AppendRune(nil, r) {
				dst = fmt.Appendf(dst, `\u%04x`, unit)
			}
		}
		i += n
	}
	return append(dst, text[plain:]...)
}

// PrintableJSON returns a writer that does as [AppendPrintableJSON] to whole JSON values, however they are split.
func PrintableJSON(w io.Writer) io.Writer { return &jsonWriter{w: w} }

type jsonWriter struct {
	w         io.Writer
	held, out []byte // held is what came after the last ASCII, and may end in a part of a character
}

func (j *jsonWriter) Write(p []byte) (int, error) {
	whole := len(p)
	for whole > 0 && p[whole-1] >= utf8.RuneSelf {
		whole--
	}
	if whole > 0 {
		j.held = append(j.held, p[:whole]...)
		j.out, j.held = AppendPrintableJSON(j.out[:0], j.held), j.held[:0]
		if _, err := j.w.Write(j.out); err != nil {
			return 0, err
		}
	}
	j.held = append(j.held, p[whole:]...)
	return len(p), nil
}

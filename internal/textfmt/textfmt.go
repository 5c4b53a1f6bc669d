// Package textfmt formats text for people.
package textfmt

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/segalloc/segalloc/trace"
)

// Printable escapes whatever a terminal might obey, line feeds included.
func Printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Count returns "1 block" or "2 blocks".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Shorten cuts the middle out of text that has more than n characters.
func Shorten(text string, n int) string {
	const gap = "..."
	if len(text) <= n {
		return text
	}
	runes := []rune(text)
	switch kept := n - len(gap); {
	case len(runes) <= n:
		return text
	case kept <= 0:
		return gap[:max(n, 0)]
	default:
		return string(runes[:kept/2]) + gap + string(runes[len(runes)-(kept-kept/2):])
	}
}

var unit = regexp.MustCompile(`^([KMGTPE]i)?B[.,:;)]*$`)

// Wrap breaks text at its spaces into lines of up to 100 characters, and indents all but the first.
// A unit stays with its number.
func Wrap(text, indent string) string {
	const width = 100
	var b strings.Builder
	column := 0
	for i, word := range strings.Split(text, " ") {
		n := utf8.RuneCountInString(word)
		if i > 0 && column+1+n > width && !unit.MatchString(word) {
			b.WriteString("\n" + indent)
			column = len(indent)
		} else if i > 0 {
			b.WriteByte(' ')
			column++
		}
		b.WriteString(word)
		column += n
	}
	return b.String()
}

// Pool returns what to call a pool: its name if it has one, and else "default" or PyTorch's ID.
func Pool(name string, id trace.PoolID) string {
	switch {
	case name != "":
		return name
	case id == trace.PoolID{}:
		return "default"
	}
	return id.String()
}

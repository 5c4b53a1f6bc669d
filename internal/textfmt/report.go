package textfmt

import (
	"strings"

	"github.com/segalloc/segalloc/device"
)

// Notes returns the paragraph of a report's notes, after a blank line, or nothing. A note is a clause without a full stop.
func Notes(notes []string) string {
	var b strings.Builder
	for _, note := range notes {
		b.WriteString("\n" + Wrap("Note: "+Printable(note)+".", "      "))
	}
	if len(notes) > 0 {
		b.WriteString("\n")
	}
	return b.String()
}

// SizeOrDash returns a size for a cell of a table, in which a dash stands for none.
func SizeOrDash(size device.Size) string {
	if size == 0 {
		return "-"
	}
	return size.String()
}

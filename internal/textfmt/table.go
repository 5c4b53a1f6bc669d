package textfmt

import (
	"strings"
	"unicode/utf8"
)

// Table lines rows up in columns, and makes their text printable. align has a letter for each
// column: 'r' for the right, and 'l' for the left. A row may have fewer cells than that.
func Table(align string, rows [][]string) string {
	widths := make([]int, len(align))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(Printable(cell)))
		}
	}
	var b strings.Builder
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = Printable(cell)
			if pad := strings.Repeat(" ", widths[i]-utf8.RuneCountInString(cells[i])); align[i] == 'r' {
				cells[i] = pad + cells[i]
			} else {
				cells[i] += pad
			}
		}
		b.WriteString(strings.TrimRight(strings.Join(cells, "  "), " ") + "\n")
	}
	return b.String()
}

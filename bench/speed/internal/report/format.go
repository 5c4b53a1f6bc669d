package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// number formats x with a decimal place below 100, and with commas. It is empty if x was not measured.
func number(x float64) string {
	if math.Abs(x) < 99.95 {
		return strconv.FormatFloat(x, 'f', 1, 64)
	}
	return whole(x)
}

func whole(x float64) string {
	if math.IsNaN(x) {
		return ""
	}
	return commas(strconv.FormatFloat(x, 'f', 0, 64))
}

// signed is number with a plus sign.
func signed(x float64) string {
	if x >= 0 {
		return "+" + number(x)
	}
	return number(x)
}

// ratio is number with more places for a speed-up below 1.
func ratio(x float64) string {
	if x < 0.995 {
		return fmt.Sprintf("%#.2g", x)
	}
	return number(x)
}

// table returns a section in Markdown, or nothing if there are no rows. Columns after
// the first are aligned right, and those that are empty throughout are left out.
func table(title, note string, header []string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	lines := make([]string, 2+len(rows))
	for i, heading := range header {
		column, filled := []string{heading, "--:"}, false
		if i == 0 {
			column[1] = "---"
		}
		for _, row := range rows {
			column, filled = append(column, row[i]), filled || row[i] != ""
		}
		for j := 0; filled && j < len(lines); j++ {
			lines[j] += "| " + column[j] + " "
		}
	}
	return "\n### " + title + "\n\n" + note + "\n\n" + strings.Join(lines, "|\n") + "|\n"
}

// describe returns the name of a benchmark's row.
func describe(benchmark string) string {
	goroutines, _ := strconv.Atoi(key(benchmark, "goroutines"))
	size := key(benchmark, "size")
	if i := strings.IndexAny(size, "KMG"); i > 0 {
		size = size[:i] + " " + size[i:]
	}
	switch kind, _, _ := strings.Cut(benchmark, "/"); {
	case kind == "Pair":
		return size + ", " + textfmt.Count(goroutines, "goroutine")
	case kind == "TwoBlocks":
		return "4 and 8 KiB, freed in that order"
	case kind == "RoundStreams":
		return "1 goroutine round " + key(benchmark, "streams") + " streams"
	case kind == "OneStream":
		return textfmt.Count(goroutines, "goroutine") + " on one stream"
	case kind == "CrossStream":
		return size + ", used on a second stream"
	case kind == "FirstBlock":
		return size
	case kind == "Recording" && goroutines > 0:
		return "pair, " + textfmt.Count(goroutines, "goroutine")
	case kind == "Recording":
		return "warm replay of " + key(benchmark, "trace") + ", on " + key(benchmark, "backend")
	default:
		return key(benchmark, "trace")
	}
}

func commas(digits string) string {
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

package ranks

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/internal/words"
)

// mostFindings is how many findings the text shows. The JSON has them all.
const mostFindings = 8

// column is a column of the table that has a row for each file.
type column struct {
	heading string
	align   string // "l" or "r"
	cell    func(*Row) string
}

func sizeColumn(heading string, size func(*Row) device.Size) column {
	return column{heading, "r", func(row *Row) string { return words.SizeOrDash(size(row)) }}
}

var (
	peakColumn     = sizeColumn("peak", func(row *Row) device.Size { return row.PeakAllocated })
	reservedColumn = sizeColumn("peak reserved", func(row *Row) device.Size { return row.PeakReserved })
	growthColumn   = sizeColumn("growth", func(row *Row) device.Size { return row.Growth })
)

// text returns the summary, the table of files with some columns, and the findings that have more to them than their sentence.
func (r *Report) text(columns ...column) string {
	text := paragraph(r.Summary) + "\n" + r.table(columns)
	for i, f := range r.Findings {
		if i == mostFindings {
			return text + fmt.Sprintf("\n--json has %s.\n", words.Count(len(r.Findings)-i, "more finding"))
		}
		if len(f.Holds) == 0 && len(f.Details) == 0 && strings.Contains(r.Summary, f.Message) {
			continue
		}
		usual := "others"
		if f.Kind == Growth {
			usual = "at first"
		}
		text += "\n" + paragraph(f.Message) + holdings.Text(f.Holds, usual)
		for _, line := range f.Details {
			text += words.Wrap("  "+words.Printable(line), "  ") + "\n"
		}
	}
	return text
}

func paragraph(text string) string { return words.Wrap(words.Printable(text), "") + "\n" }

func (r *Report) table(columns []column) string {
	align := "rlr"
	heading := []string{"rank", "file", "device"}
	for _, c := range columns {
		align += c.align
		heading = append(heading, c.heading)
	}
	cells := [][]string{heading}
	for _, row := range r.Rows {
		line := []string{ordinalOrDash(row.Rank), words.Shorten(row.Name, 60), ordinalOrDash(row.Device)}
		switch {
		case row.Error != "":
			line = append(line, "error")
		case row.Device == nil:
			line = append(line, "empty")
		default:
			for _, c := range columns {
				line = append(line, c.cell(row))
			}
		}
		cells = append(cells, line)
	}
	if !slices.ContainsFunc(r.Rows, func(row *Row) bool { return row.Rank != nil }) {
		align = align[1:]
		for i := range cells {
			cells[i] = cells[i][1:]
		}
	}
	return words.Table(align, cells)
}

func ordinalOrDash(n *int) string {
	if n == nil {
		return "-"
	}
	return strconv.Itoa(*n)
}

var figure = regexp.MustCompile(`\d[\d.]*( [KMGT]?i?B)?`)

// rowNotes says what the table leaves out. Notes of the files that differ only in their figures are given once.
func (r *Report) rowNotes() []string {
	notes := []string{}
	if empty := r.empty(); len(empty) > 0 {
		notes = append(notes, describe(empty...)+": the snapshot holds no memory and no events")
	}
	rows := r.measured()
	if untraced := where(rows, func(row *Row) bool { return !row.traced() }); len(untraced) > 0 && len(untraced) < len(rows) {
		notes = append(notes, describe(untraced...)+": without a trace the peak is not known, and is not compared")
	}
	if spread := where(rows, func(row *Row) bool { return row.elsewhere > 0 }); len(spread) > 0 {
		_, most := sizeRange(spread, func(row *Row) device.Size { return row.elsewhere })
		notes = append(notes, fmt.Sprintf("%s also %s up to %v on another device; --device chooses one", describe(spread...), verb(spread, "hold"), most))
	}
	var firsts []string
	sharing := map[string][]*Row{}
	for _, row := range rows {
		for _, note := range row.notes {
			kind := figure.ReplaceAllString(note, "")
			if sharing[kind] == nil {
				firsts = append(firsts, note)
			}
			sharing[kind] = append(sharing[kind], row)
		}
	}
	for _, note := range firsts {
		like := slices.Compact(sharing[figure.ReplaceAllString(note, "")])
		if slices.ContainsFunc(like, func(row *Row) bool { return !slices.Contains(row.notes, note) }) {
			notes = append(notes, fmt.Sprintf("%s: %s; likewise %s", describe(like[0]), note, describe(like[1:]...)))
		} else {
			notes = append(notes, describe(like...)+": "+note)
		}
	}
	return notes
}

package ranks

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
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
	return column{heading, "r", func(row *Row) string { return textfmt.SizeOrDash(size(row)) }}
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
			return text + fmt.Sprintf("\n--json has %s.\n", textfmt.Count(len(r.Findings)-i, "more finding"))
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
			text += textfmt.Wrap("  "+textfmt.Printable(line), "  ") + "\n"
		}
	}
	return text
}

func paragraph(text string) string { return textfmt.Wrap(textfmt.Printable(text), "") + "\n" }

func (r *Report) table(columns []column) string {
	align := "rlr"
	heading := []string{"rank", "file", "device"}
	for _, c := range columns {
		align += c.align
		heading = append(heading, c.heading)
	}
	cells := [][]string{heading}
	for _, row := range r.Rows {
		line := []string{ordinalOrDash(row.Rank), textfmt.Shorten(row.Name, 60), ordinalOrDash(row.Device)}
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
	return textfmt.Table(align, cells)
}

func ordinalOrDash(n *int) string {
	if n == nil {
		return "-"
	}
	return strconv.Itoa(*n)
}

// rowNotes says what the table leaves out.
func (r *Report) rowNotes() []string {
	var notes rankfiles.Notes
	for _, row := range r.empty() {
		notes.Add(row.File, "the snapshot holds no memory and no events")
	}
	rows := r.measured()
	someTraced := slices.ContainsFunc(rows, (*Row).traced)
	for _, row := range rows {
		if someTraced && !row.traced() {
			notes.Add(row.File, "it has no peak to compare with those of the others")
		}
		notes.Add(row.File, row.notes...)
	}
	merged := notes.Merged()
	if spread := where(rows, func(row *Row) bool { return row.elsewhere > 0 }); len(spread) > 0 {
		_, most := sizeRange(spread, func(row *Row) device.Size { return row.elsewhere })
		merged = append(merged, fmt.Sprintf("%s also %s up to %v on another device; --device chooses one", describe(spread...), verb(spread, "hold"), most))
	}
	return merged
}

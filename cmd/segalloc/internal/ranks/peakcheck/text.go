package peakcheck

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// place is a device of a file.
type place struct {
	file rankfiles.File
	Device
}

func (p place) String() string {
	return fmt.Sprintf("device %d of %s", p.Device.Device, p.file.Name)
}

// places returns the devices of which something is true.
func (r *Report) places(keep func(Device) bool) (all []place) {
	for _, f := range r.Files {
		for _, d := range f.Devices {
			if keep(d) {
				all = append(all, place{f.File, d})
			}
		}
	}
	return all
}

func byPeak(x, y place) int   { return cmp.Compare(x.Peak, y.Peak) }
func byGrowth(x, y place) int { return cmp.Compare(x.Change.Growth, y.Change.Growth) }

func (r *Report) overBudget() []place { return r.places(func(d Device) bool { return d.Over > 0 }) }

func (r *Report) grown() []place { return r.places(func(d Device) bool { return d.Change.tooLarge() }) }

func (r *Report) summarize() string {
	if r.OK {
		return r.success()
	}
	var parts []string
	if over := r.overBudget(); len(over) > 0 {
		worst := slices.MaxFunc(over, byPeak)
		parts = append(parts, fmt.Sprintf("%v %s, which is %v over the budget of %v%s", worst, worst.amount(), worst.Over, r.Max, andOthers(over)))
	}
	if grown := r.grown(); len(grown) > 0 {
		worst := slices.MaxFunc(grown, byGrowth)
		parts = append(parts, fmt.Sprintf("%v grew by %v, which is %v more than the tolerance of %s allows%s",
			worst, worst.Change.Growth, worst.Change.Growth-worst.Change.Allowed, r.Tolerance, andOthers(grown)))
	}
	if unchecked := filesWhere(r.Files, func(f File) bool { return f.err != nil }); len(unchecked) > 0 {
		parts = append(parts, rankfiles.Describe(unchecked...)+" could not be checked")
	}
	return "Failed: " + strings.Join(parts, "; ") + "."
}

func andOthers(all []place) string {
	if len(all) == 1 {
		return ""
	}
	return " (the worst of " + textfmt.Count(len(all), "device") + ")"
}

func (r *Report) success() string {
	highest := slices.MaxFunc(r.places(func(Device) bool { return true }), byPeak)
	text := fmt.Sprintf("Passed: %v %s", highest, highest.amount())
	if r.Max > 0 {
		text += fmt.Sprintf(", within the budget of %v", r.Max)
	}
	if r.Tolerance != "" {
		text += ", and no device grew by more than " + r.Tolerance
	}
	if partial := r.places(func(d Device) bool { return d.Partial }); len(partial) > 0 {
		return fmt.Sprintf("%s. On %s only a part of the run is recorded, so the peak may have been higher.", text, textfmt.Count(len(partial), "device"))
	}
	return text + "."
}

func (d Device) amount() string {
	if d.Traced {
		return "peaks at " + d.Peak.String()
	}
	return "holds " + d.Peak.String()
}

func filesWhere(files []File, keep func(File) bool) (kept []rankfiles.File) {
	for _, f := range files {
		if keep(f) {
			kept = append(kept, f.File)
		}
	}
	return kept
}

// notesOn says where a check saw less than the whole run.
func notesOn(members []member, files []File) []string {
	var notes rankfiles.Notes
	for i, m := range members {
		if m.Err != nil {
			continue
		}
		notes.Add(m.File, m.Value.notes...)
		if m.Value.failures > 0 {
			notes.Add(m.File, "a request ran out of memory, so the program wanted more than the peak; segalloc explain says why")
		}
		if slices.ContainsFunc(files[i].Devices, func(d Device) bool { return d.Change != nil && d.Change.At == analysis.AtNow }) {
			notes.Add(m.File, "it or its baseline has no trace, so their last states are compared, and not their peaks")
		}
	}
	return notes.Merged()
}

// String returns the summary, a row for each device, and the holders of the worst ones.
func (r *Report) String() string {
	text := textfmt.Wrap(textfmt.Printable(r.Summary), "") + "\n\n" + r.table()
	if over := r.overBudget(); len(over) > 0 {
		worst := slices.MaxFunc(over, byPeak)
		rows := make([][]string, len(worst.Holders))
		for i, h := range worst.Holders {
			rows[i] = analysis.OwnerRows(h.Owner, "", h.Bytes.String())[0]
		}
		text += fmt.Sprintf("\nThe largest holders on %s:\n%s", textfmt.Printable(worst.String()), textfmt.Table("lrl", rows))
	}
	if grown := r.grown(); len(grown) > 0 {
		if worst := slices.MaxFunc(grown, byGrowth); len(worst.Change.Grew) > 0 {
			text += fmt.Sprintf("\nWhat grew on %s:\n%s", textfmt.Printable(worst.String()), holdings.Text(worst.Change.Grew, "baseline"))
		}
	}
	return text + textfmt.Notes(r.Notes)
}

func (r *Report) table() string {
	rows := [][]string{{"result", "file", "device", "peak"}}
	if r.Tolerance != "" {
		rows[0] = append(rows[0], "baseline", "change")
	}
	for _, f := range r.Files {
		name := textfmt.Shorten(f.Name, 60)
		if len(f.Devices) == 0 {
			rows = append(rows, []string{"error", name})
		}
		for _, d := range f.Devices {
			peak := d.Peak.String()
			if d.Partial {
				peak = "at least " + peak
			}
			row := []string{f.result(d), name, strconv.Itoa(d.Device), peak}
			if d.Change != nil {
				row = append(row, textfmt.SizeOrDash(d.Change.Before), signed(d.Change.Growth))
			}
			rows = append(rows, row)
		}
	}
	return textfmt.Table("llrrrr", rows)
}

func (f File) result(d Device) string {
	switch {
	case d.Over > 0 && d.Change.tooLarge():
		return "over, grew"
	case d.Over > 0:
		return "over"
	case d.Change.tooLarge():
		return "grew"
	case f.err != nil:
		return "error"
	}
	return "ok"
}

func signed(size device.Size) string {
	if size > 0 {
		return "+" + size.String()
	}
	return textfmt.SizeOrDash(size)
}

package analysis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// summaryRows is the most pools of a device, and streams of a pool, that the text lists. The rest are summed.
const summaryRows = 12

// String returns a table and a few lines for each device.
func (s *Summary) String() string {
	var b strings.Builder
	origin := textfmt.Printable(cmp.Or(map[string]string{"pytorch": "PyTorch", "rmm": "RMM", "pytorch-profiler": "PyTorch's profiler", "pytorch-timeline": "PyTorch's profiler"}[s.Source], s.Source))
	state := fmt.Sprintf("%v allocated of %v reserved, in %s", s.Allocated, s.Reserved, textfmt.Count(s.Segments, "segment"))
	if s.Usage == (Usage{}) && s.Events > 0 { // "0 B allocated" would be false of a log
		state = "No segments"
	}
	fmt.Fprintf(&b, "%s; %s; recorded by %s\n", state, textfmt.Count(s.Events, "event"), origin)
	if s.Settings != "" {
		fmt.Fprintf(&b, "Settings: %s\n", textfmt.Printable(s.Settings))
	}
	for i := range s.Devices {
		b.WriteString("\n" + s.Devices[i].text())
	}
	if s.Host != nil {
		fmt.Fprintf(&b, "\nPinned host memory: %v allocated of %v reserved, in %s\n", s.Host.Allocated, s.Host.Reserved, textfmt.Count(s.Host.Segments, "segment"))
	}
	return b.String() + textfmt.Notes(s.Notes)
}

func (d *DeviceSummary) text() string {
	about := slices.DeleteFunc([]string{d.Name, d.Backend, sizeIfAny("%v", d.Capacity), sizeIfAny("limit %v", d.Limit)}, func(s string) bool { return s == "" })
	text := textfmt.Printable(strings.TrimSuffix(fmt.Sprintf("Device %d: %s", d.Device, strings.Join(about, ", ")), ": ")) + "\n"
	if d.Segments > 0 {
		text += textfmt.Table("lrrrrrr", d.rows()) + "\n"
	}
	return text + textfmt.Table("ll", d.facts())
}

func (d *DeviceSummary) rows() [][]string {
	rows := [][]string{{"", "segments", "reserved", "allocated", "pending", "cached", "largest free"}}
	row := func(name string, u Usage) {
		cells := []string{"  " + name, strconv.Itoa(u.Segments)}
		for _, size := range []device.Size{u.Reserved, u.Allocated, u.Pending, u.Cached, u.LargestFree} {
			cells = append(cells, textfmt.SizeOrDash(size))
		}
		rows = append(rows, cells)
	}
	row("all", d.Usage)
	if d.Large.Segments > 0 && d.Small.Segments > 0 {
		row("  large", d.Large)
		row("  small", d.Small)
	}
	var otherPools Usage
	for i, p := range d.Pools {
		if i >= summaryRows {
			otherPools.add(p.Usage)
			continue
		}
		row("pool "+textfmt.Shorten(p.Name, 32), p.Usage)
		var otherStreams Usage
		for j, s := range p.Streams {
			if j < summaryRows {
				row(fmt.Sprintf("  stream %#x", s.Stream), s.Usage)
			} else {
				otherStreams.add(s.Usage)
			}
		}
		if n := len(p.Streams) - summaryRows; n > 0 {
			row("  "+textfmt.Count(n, "other stream"), otherStreams)
		}
	}
	if n := len(d.Pools) - summaryRows; n > 0 {
		row(textfmt.Count(n, "other pool"), otherPools)
	}
	return rows
}

// facts returns the names and the values of what the table does not hold.
func (d *DeviceSummary) facts() (rows [][]string) {
	fact := func(has bool, name, format string, args ...any) {
		if has {
			rows = append(rows, []string{"  " + name, fmt.Sprintf(format, args...)})
		}
	}
	fact(d.Blocks > 0, "allocated", "%s; rounding wastes %v", textfmt.Count(d.Blocks, "block"), d.Rounding)
	fact(d.Cached > 0, "cached", "%v in idle segments, %v in segments that are in use", d.Idle, d.Cached-d.Idle)
	fact(d.PeakAllocated > 0, "peak", "%v allocated%s", d.PeakAllocated, sizeIfAny(", %v reserved", d.PeakReserved))
	fact(d.TraceEnd > 0, "at the end", "%v allocated, by the trace", d.TraceEnd)
	for _, p := range d.Pools {
		fact(p.Policy != "", "pool", "%s: %s%s", p.Name, p.Policy, sizeIfAny(", limit %v", p.Limit))
		fact(p.Paused > 0, "paused", "%s: %v given back", p.Name, p.Paused)
	}
	for _, r := range d.Registrations {
		fact(true, "registered", "%s: %s, %v", r.Communicator, textfmt.Count(r.Segments, "segment"), r.Bytes)
	}
	actions := slices.SortedFunc(maps.Keys(d.Actions), func(x, y string) int {
		return cmp.Or(cmp.Compare(d.Actions[y], d.Actions[x]), cmp.Compare(x, y))
	})
	for i, name := range actions {
		actions[i] = fmt.Sprintf("%d %s", d.Actions[name], name)
	}
	name := "events"
	for line := range slices.Chunk(actions, 3) {
		fact(true, name, "%s", strings.Join(line, ", "))
		name = ""
	}
	fact(d.Failures > 0, "failures", "%s ran out of memory", textfmt.Count(d.Failures, "request"))
	return rows
}

// sizeIfAny formats size, unless it is 0.
func sizeIfAny(format string, size device.Size) string {
	if size == 0 {
		return ""
	}
	return fmt.Sprintf(format, size)
}

package cli

import (
	"fmt"
	"strings"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/whatif"
)

const noGPUNote = "there is no GPU, so host memory was used (segalloc doctor says why)"

type replayReport struct {
	File            string        `json:"file"`
	Backend         string        `json:"backend"`
	Policy          string        `json:"policy"`
	Ops             int           `json:"ops"`
	PeakRequested   device.Size   `json:"peak_requested_bytes"`
	RecordedPeak    device.Size   `json:"recorded_peak_reserved_bytes,omitempty"`
	Baseline        device.Size   `json:"as_recorded_peak_reserved_bytes,omitempty"`
	Registrations   int64         `json:"registrations"`
	Deregistrations int64         `json:"deregistrations"`
	Passes          []replay.Pass `json:"passes"`
	Out             string        `json:"out,omitempty"`
	Notes           []string      `json:"notes,omitempty"`

	deviceName                     string
	comms                          int
	recordedMaps, recordedLateMaps int
}

func newReplayReport(w recordedWork, m *segalloc.Memory) *replayReport {
	info := m.Device().Info()
	r := &replayReport{
		File: w.name, Backend: info.Backend, Policy: m.Policy().String(), deviceName: info.Name,
		Ops: w.Count, PeakRequested: w.PeakRequested, RecordedPeak: w.RecordedPeak, Baseline: w.baseline, Notes: w.Notes,
		recordedMaps: w.RecordedMaps, recordedLateMaps: w.RecordedLateMaps,
	}
	for _, setting := range m.Ineffective() {
		r.Notes = append(r.Notes, setting.String())
	}
	if m.Fallback != nil {
		r.Notes = append(r.Notes, noGPUNote)
	}
	return r
}

func (r *replayReport) efficiency(reserved device.Size) string {
	if reserved == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f%%", 100*float64(r.PeakRequested)/float64(reserved))
}

// comparison claims a saving only if the recorded allocator, given the same calls, reserves what the recording shows.
// Otherwise the difference may come from what a replay leaves out, such as earlier work or private pools.
func (r *replayReport) comparison() string {
	peak := r.Passes[0].PeakReserved
	change := func(bytes device.Size, direction string) string {
		return fmt.Sprintf("%v (%.1f%%) %s than recorded.", bytes, 100*float64(bytes)/float64(r.RecordedPeak), direction)
	}
	switch {
	case r.RecordedPeak == 0:
		return "The recording does not say what was reserved."
	case peak == r.RecordedPeak:
		return "The same as recorded, to the byte."
	case peak > r.RecordedPeak:
		return change(peak-r.RecordedPeak, "more")
	case r.Baseline == r.RecordedPeak:
		return change(r.RecordedPeak-peak, "less")
	case whatif.Agree(peak, r.RecordedPeak):
		return "About the same as recorded."
	case r.Baseline == 0:
		return "The two peaks cannot be compared, since this replay cannot reproduce the recording."
	case !whatif.Agree(r.Baseline, r.RecordedPeak):
		return fmt.Sprintf("The two peaks cannot be compared: in a replay, the recorded allocator itself reserves %v.", r.Baseline)
	case whatif.Agree(peak, r.Baseline):
		return "About the same as recorded."
	}
	return change(r.RecordedPeak-peak, "less")
}

func (r *replayReport) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "workload  %s: %d operations, %v requested at the peak\n", textfmt.Printable(r.File), r.Ops, r.PeakRequested)
	fmt.Fprintf(&b, "back end  %s (%s)\n", r.Backend, r.deviceName)
	fmt.Fprintf(&b, "policy    %s\n", r.Policy)
	if r.comms > 0 {
		fmt.Fprintf(&b, "comms     %d: %d registrations, %d deregistrations\n", r.comms, r.Registrations, r.Deregistrations)
	}

	fmt.Fprintf(&b, "\n%-9s %14s %11s %7s %10s %9s %8s\n", "", "peak reserved", "efficiency", "maps", "late maps", "reclaims", "ns/op")
	if r.RecordedPeak > 0 {
		fmt.Fprintf(&b, "%-9s %14v %11s", "recorded", r.RecordedPeak, r.efficiency(r.RecordedPeak))
		if r.recordedMaps > 0 {
			fmt.Fprintf(&b, " %7d %10d", r.recordedMaps, r.recordedLateMaps)
		}
		b.WriteByte('\n')
	}
	for i, p := range r.Passes {
		fmt.Fprintf(&b, "pass %-4d %14v %11s %7d %10d %9d %8.0f\n",
			i+1, p.PeakReserved, r.efficiency(p.PeakReserved), p.SegmentsCreated, p.SegmentsCreatedLate, p.Reclaims, p.NsPerOp)
	}

	b.WriteString("\n" + r.comparison() + "\n")
	b.WriteString("A map is the driver's work of putting memory at an address. Late ones are in the second half of a pass.\n")
	if r.Out != "" && r.Out != standard {
		fmt.Fprintf(&b, "The snapshot is in %s; ns/op includes recording it.\n", textfmt.Printable(r.Out))
	}
	for _, note := range r.Notes {
		fmt.Fprintf(&b, "Note: %s.\n", note)
	}
	return b.String()
}

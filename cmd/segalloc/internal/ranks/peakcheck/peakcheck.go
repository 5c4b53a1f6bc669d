// Package peakcheck holds the peak of live memory on every device of some snapshots against a budget, or against an earlier run.
package peakcheck

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
)

// Options are the choices for [Run].
type Options struct {
	// Max is the budget of each device, or 0 for none.
	Max device.Size
	// Baseline is the path of a file or a folder, or empty for none.
	Baseline  string
	Tolerance Tolerance
	// Device is the one ordinal to check, or nil for all.
	Device *int
	// Skip names more code as framework, for the sites in the report.
	Skip []string
	// Partial lets a file pass although it, or its baseline, shows only a part of the run.
	Partial bool
}

// Report is the outcome of a check.
type Report struct {
	// OK is true if every file was read, and passed.
	OK        bool              `json:"ok"`
	Summary   string            `json:"summary"`
	Max       device.Size       `json:"max_bytes,omitempty"`
	Tolerance string            `json:"tolerance,omitempty"`
	Files     []File            `json:"files"`
	Strays    []rankfiles.Stray `json:"passed_over"`
	Notes     []string          `json:"notes"`
}

// File is the outcome for one snapshot.
type File struct {
	rankfiles.File
	OK bool `json:"ok"`
	// Error says why the file could not be checked, or not against the baseline.
	Error string `json:"error,omitempty"`
	// Peak is that of the heaviest device.
	Peak     device.Size `json:"peak_allocated_bytes,omitempty"`
	Baseline string      `json:"baseline,omitempty"`
	Devices  []Device    `json:"devices"`

	err error
}

// Device is the outcome for one device that has had live memory.
type Device struct {
	Device int  `json:"device"`
	OK     bool `json:"ok"`
	// Peak is only what the snapshot holds if Traced is false.
	Peak   device.Size `json:"peak_allocated_bytes"`
	Traced bool        `json:"traced"`
	// Partial says that the file shows only a part of the run, so that the true peak may have been higher.
	Partial bool `json:"partial"`
	// Over is how far the peak passes the budget, and Holders who holds the most of such a peak.
	Over    device.Size       `json:"over_bytes,omitempty"`
	Holders []holdings.Excess `json:"holders,omitempty"`
	Change  *Change           `json:"baseline,omitempty"`
}

// Run checks the snapshots of src. It reads the baseline in the same way.
func Run(ctx context.Context, src rankfiles.Source, o Options) (*Report, error) {
	read := reader{skip: o.Skip}
	r := &Report{Max: o.Max}
	var base *baseline
	if o.Baseline != "" {
		earlier := src
		earlier.Args = []string{o.Baseline}
		job, err := read.read(ctx, earlier, o.Device)
		if err != nil {
			return nil, fmt.Errorf("the baseline: %w", err)
		}
		lone := len(job.Members) == 1 && job.Members[0].Rank == nil
		base = &baseline{job.Members, lone || !rankfiles.Several(earlier.Args)}
		r.Tolerance = o.Tolerance.String()
	}
	job, err := read.read(ctx, src, o.Device)
	if err != nil {
		return nil, err
	}
	for _, m := range job.Members {
		r.Files = append(r.Files, check(m, base, o))
	}
	r.OK = !slices.ContainsFunc(r.Files, func(f File) bool { return !f.OK })
	r.Strays = job.Strays
	r.Summary = r.summarize()
	r.Notes = append(notesOn(job.Members, r.Files), job.Notes...)
	if base != nil && rankfiles.Several(src.Args) {
		if unused := base.unused(job.Members); len(unused) > 0 {
			r.Notes = append(r.Notes, "only the baseline has "+rankfiles.Describe(unused...))
		}
	}
	return r, nil
}

func check(m member, base *baseline, o Options) File {
	f := File{File: m.File, Devices: []Device{}, err: m.Err}
	var earlier member
	if f.err == nil && base != nil {
		earlier, f.err = base.match(m.File)
		f.Baseline = earlier.Path
	}
	if f.err == nil && !o.Partial {
		f.err = m.Value.checkWhole(m.Path)
	}
	if f.err == nil && !o.Partial && base != nil {
		f.err = earlier.Value.checkWhole("the baseline " + earlier.Path)
	}
	if f.err != nil {
		f.Error = f.err.Error()
	}
	if m.Err != nil {
		return f
	}
	f.Peak = m.Value.devices[0].peak.bytes
	for i, measured := range m.Value.devices {
		d := Device{Device: measured.ordinal, Peak: measured.peak.bytes, Traced: measured.traced, Partial: measured.unseen != ""}
		if o.Max > 0 && d.Peak > o.Max {
			d.Over = d.Peak - o.Max
			d.Holders = holdings.Main(measured.peak.held.Largest())
		}
		if earlier.Value != nil {
			d.Change = change(m, earlier, i, o.Tolerance)
		}
		d.OK = d.Over == 0 && !d.Change.tooLarge()
		f.Devices = append(f.Devices, d)
	}
	slices.SortFunc(f.Devices, func(x, y Device) int { return cmp.Compare(x.Device, y.Device) })
	f.OK = f.err == nil && !f.exceeded()
	return f
}

func (f File) exceeded() bool {
	return slices.ContainsFunc(f.Devices, func(d Device) bool { return !d.OK })
}

// Exceeded reports whether any device passes the budget, or has grown by more than the tolerance.
func (r *Report) Exceeded() bool { return slices.ContainsFunc(r.Files, File.exceeded) }

// Err joins the errors of the files that could not be checked.
func (r *Report) Err() error {
	all := make([]error, len(r.Files))
	for i, f := range r.Files {
		all[i] = f.err
	}
	return rankfiles.Join(all)
}

package peakcheck

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// baseline is the snapshots of an earlier run.
type baseline struct {
	members []member
	// forAll is true if it is one file that stands for every rank.
	forAll bool
}

func sameRank(x, y rankfiles.File) bool { return x.Rank != nil && y.Rank != nil && *x.Rank == *y.Rank }

// match returns the file of the baseline that has the same name, or else the heaviest of the same rank.
func (b *baseline) match(f rankfiles.File) (member, error) {
	var matches []member
	for _, m := range b.members {
		if b.forAll || m.Name == f.Name {
			matches = []member{m}
			break
		}
		if sameRank(m.File, f) {
			matches = append(matches, m)
		}
	}
	if len(matches) == 0 {
		return member{}, fmt.Errorf("%s: %w: the baseline has no file of the same name or rank", textfmt.Printable(f.Path), analysis.ErrLacks)
	}
	for _, m := range matches {
		if m.Err != nil {
			return member{}, fmt.Errorf("the baseline of %s: %w", rankfiles.Describe(f), m.Err)
		}
	}
	return slices.MaxFunc(matches, func(x, y member) int {
		return cmp.Compare(x.Value.devices[0].peak.bytes, y.Value.devices[0].peak.bytes)
	}), nil
}

// unused returns the files of the baseline whose rank and name no file of the check has.
func (b *baseline) unused(checked []member) (files []rankfiles.File) {
	for _, m := range b.members {
		if !b.forAll && !slices.ContainsFunc(checked, func(c member) bool { return c.Name == m.Name || sameRank(c.File, m.File) }) {
			files = append(files, m.File)
		}
	}
	return files
}

// counterpart returns the device of the baseline for device i of a file, or nil if there is none. A rank may run
// on another GPU each time, so ordinals match only between files with the same ones. Others match by their weight.
func counterpart(file, base member, i int) *devicePeak {
	devices := base.Value.devices
	place := func(d devicePeak) int {
		return slices.IndexFunc(devices, func(other devicePeak) bool { return other.ordinal == d.ordinal })
	}
	otherRank := file.Rank != nil && base.Rank != nil && *file.Rank != *base.Rank
	sameOrdinals := len(file.Value.devices) == len(devices) && !slices.ContainsFunc(file.Value.devices, func(d devicePeak) bool { return place(d) < 0 })
	if sameOrdinals && !otherRank {
		i = place(file.Value.devices[i])
	}
	if i >= len(devices) {
		return nil
	}
	return &devices[i]
}

// Change is how a device differs from its baseline.
type Change struct {
	// Device is the ordinal in the baseline. It is nil if the baseline has fewer devices, and then Before is 0.
	Device *int `json:"device"`
	// At is the peak, or now if either file lacks a trace.
	At      analysis.When `json:"at"`
	Before  device.Size   `json:"before_bytes"`
	Growth  device.Size   `json:"growth_bytes"` // It is negative if the memory shrank.
	Allowed device.Size   `json:"allowed_bytes"`
	// Grew is the sites that hold more than they did.
	Grew []holdings.Excess `json:"grew"`
}

func (c *Change) tooLarge() bool { return c != nil && c.Growth > c.Allowed }

// change compares device i of a file with the baseline.
func change(file, base member, i int, tolerance Tolerance) *Change {
	now := file.Value.devices[i]
	was := counterpart(file, base, i)
	if was == nil {
		// Any percentage of nothing would fail a rank for the few bytes that it puts on a second device.
		allowed := tolerance.over(base.Value.devices[0].peak.bytes)
		return &Change{At: analysis.AtPeak, Growth: now.peak.bytes, Allowed: allowed, Grew: holdings.Main(now.peak.held.Largest())}
	}
	c := &Change{Device: &was.ordinal, At: analysis.AtPeak}
	before := was.peak
	after := now.peak
	if !was.traced || !now.traced {
		c.At = analysis.AtNow
		before = was.last
		after = now.last
	}
	c.Before = before.bytes
	c.Growth = after.bytes - before.bytes
	c.Allowed = tolerance.over(before.bytes)
	c.Grew = holdings.Main(after.held.Since(before.held))
	return c
}

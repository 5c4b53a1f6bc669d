package peakcheck

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/holdings"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/internal/timeline"
	"github.com/segalloc/segalloc/snapshot"
)

// peaks is all that a check needs of one snapshot.
type peaks struct {
	devices  []devicePeak // the heaviest first
	failures int
	notes    []string
}

type devicePeak struct {
	ordinal int
	traced  bool
	// unseen says why the file does not show the whole run, in a clause. It is empty if the file does.
	unseen string
	// peak is the same as last if there is no trace.
	peak, last state
}

// state is the live memory of a device at one moment.
type state struct {
	bytes device.Size
	held  holdings.Table
}

type member = rankfiles.Member[*peaks]

// reader reads the files of a check, and those of its baseline, so that their holders can be compared.
type reader struct {
	owners holdings.Owners
	skip   []string
}

func (r *reader) read(ctx context.Context, src rankfiles.Source, ordinal *int) (*rankfiles.Job[*peaks], error) {
	return rankfiles.Read(ctx, src, func(snap *snapshot.Snapshot) (*peaks, error) { return r.measure(snap, ordinal) })
}

func (r *reader) measure(snap *snapshot.Snapshot, ordinal *int) (*peaks, error) {
	rec := analysis.NewRecording(snap)
	summary, err := rec.Stats(analysis.StatsOptions{Device: ordinal})
	if err != nil {
		return nil, err
	}
	p := &peaks{failures: summary.Failures, notes: summary.Notes}
	for _, d := range summary.Devices {
		if analysis.MostLive(&d) == 0 {
			continue
		}
		measured := devicePeak{ordinal: d.Device, traced: d.PeakAllocated > 0, unseen: unseenPart(rec.Timeline(d.Device))}
		if measured.last, err = r.stateAt(rec, d.Device, analysis.AtNow); err != nil {
			return nil, err
		}
		measured.peak = measured.last
		if measured.traced {
			if measured.peak, err = r.stateAt(rec, d.Device, analysis.AtPeak); err != nil {
				return nil, err
			}
		}
		p.devices = append(p.devices, measured)
	}
	if len(p.devices) == 0 {
		return nil, fmt.Errorf("%w: it shows no live memory at any time, so there is nothing to check", analysis.ErrLacks)
	}
	slices.SortStableFunc(p.devices, func(x, y devicePeak) int { return cmp.Compare(y.peak.bytes, x.peak.bytes) })
	return p, nil
}

// unseenPart returns a clause that says which part of the run a timeline lacks, or nothing if it has all of it.
func unseenPart(t *timeline.Timeline) string {
	untraced := func(b timeline.Block) bool { return b.From == t.Now() || b.Until == t.Now() }
	switch {
	case !t.HasTrace():
		return "has no trace"
	case t.Dropped > 0 || t.Active[0] > 0 || t.Reserved[0] > 0: // PyTorch does not count the events that its ring has lost.
		return "has a trace that begins mid-run"
	case slices.ContainsFunc(t.Blocks, untraced):
		return "has a trace that stops before the snapshot"
	}
	return ""
}

// checkWhole returns an error unless the snapshot shows the whole run on every device.
func (p *peaks) checkWhole(path string) error {
	for _, d := range p.devices {
		if d.unseen != "" {
			return fmt.Errorf("%s: %w: device %d %s, so its peak may have been higher; record every event from the first allocation, or give --partial to check only what it shows",
				textfmt.Printable(path), analysis.ErrLacks, d.ordinal, d.unseen)
		}
	}
	return nil
}

func (r *reader) stateAt(rec *analysis.Recording, ordinal int, at analysis.When) (state, error) {
	ranking, err := rec.Top(analysis.TopOptions{Device: &ordinal, At: at, Skip: r.skip})
	if err != nil {
		return state{}, err
	}
	return state{ranking.Allocated, r.owners.Table(ranking)}, nil
}

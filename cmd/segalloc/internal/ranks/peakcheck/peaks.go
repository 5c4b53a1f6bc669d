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
		measured := devicePeak{ordinal: d.Device, traced: d.PeakAllocated > 0}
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

func (r *reader) stateAt(rec *analysis.Recording, ordinal int, at analysis.When) (state, error) {
	ranking, err := rec.Top(analysis.TopOptions{Device: &ordinal, At: at, Skip: r.skip})
	if err != nil {
		return state{}, err
	}
	return state{ranking.Allocated, r.owners.Table(ranking)}, nil
}

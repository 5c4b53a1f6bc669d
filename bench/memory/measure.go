package main

import (
	"errors"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

// highestLimit is where the search for the smallest limit starts, in percent of the peak requested.
const highestLimit = 120

// contenders are the settings to compare, in the order of their columns.
var contenders = []struct {
	conf    string
	columns func(w *replay.Workload, results []replay.Pass) []cell
	limited bool // whether -limits applies
}{
	{"policy:torch", func(w *replay.Workload, results []replay.Pass) []cell {
		return []cell{efficiency("`torch`", w, results)}
	}, false},
	{"policy:lean", func(w *replay.Workload, results []replay.Pass) []cell {
		return []cell{
			efficiency("`lean`, first pass", w, results[:1]),
			efficiency("all passes", w, results),
			maps("maps, first pass", results[:1]),
			{"its second half", count, float64(results[0].SegmentsCreatedLate)},
			maps("later passes", results[1:]),
		}
	}, true},
	{"policy:lean,pages:False", inBrief("`lean`, `pages:False`"), false},
	{"policy:tight", inBrief("`tight`"), true},
}

// inBrief gives the efficiency and the maps of all passes together.
func inBrief(title string) func(*replay.Workload, []replay.Pass) []cell {
	return func(w *replay.Workload, results []replay.Pass) []cell {
		return []cell{efficiency(title, w, results), maps("maps", results)}
	}
}

func efficiency(title string, w *replay.Workload, results []replay.Pass) cell {
	var peak device.Size
	for _, pass := range results {
		peak = max(peak, pass.PeakReserved)
	}
	return cell{title, share, 100 * float64(w.PeakRequested) / float64(peak)}
}

func maps(title string, results []replay.Pass) cell {
	var sum int64
	for _, pass := range results {
		sum += pass.SegmentsCreated
	}
	return cell{title, count, float64(sum)}
}

// measure returns a workload's row of the table.
func measure(w *replay.Workload) ([]cell, error) {
	var row []cell
	for _, c := range contenders {
		results, err := play(w, alloc.WithConf(c.conf))
		if err != nil {
			return nil, err
		}
		row = append(row, c.columns(w, results)...)
		if *limits && c.limited {
			percent, err := smallestLimit(w, c.conf)
			if err != nil {
				return nil, err
			}
			row = append(row, cell{"smallest limit", limit, float64(percent)})
		}
	}
	return row, nil
}

func play(w *replay.Workload, options ...alloc.Option) (results []replay.Pass, err error) {
	m, err := segalloc.Open(segalloc.Sim, 0, options...)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	player, err := replay.NewPlayer(w, m.Allocator)
	for err == nil && len(results) < *passes {
		var pass replay.Pass
		pass, err = player.Pass()
		results = append(results, pass)
	}
	return results, err
}

// smallestLimit returns the lowest percentage from which every limit up to the highest lets all passes finish.
func smallestLimit(w *replay.Workload, conf string) (int, error) {
	for percent := highestLimit; ; percent-- {
		_, err := play(w, alloc.WithConf(conf), alloc.WithLimit(w.PeakRequested*device.Size(percent)/100))
		if errors.Is(err, alloc.ErrOutOfMemory) {
			return percent + 1, nil
		}
		if err != nil || percent == 100 {
			return percent, err
		}
	}
}

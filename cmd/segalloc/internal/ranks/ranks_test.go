package ranks_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/ranktest"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

const (
	MiB = device.MiB
	GiB = device.GiB
)

// job returns n ranks that peak at 3 GiB, on the devices of machines with eight, after change has had its way with each.
// Its files are never written.
func job(n int, change func(rank int, r *ranktest.Rank)) rankfiles.Source {
	snapshots := map[string]*snapshot.Snapshot{}
	var src rankfiles.Source
	for rank := range n {
		r := ranktest.Rank{Device: rank % 8, Weights: GiB, Activations: 2 * GiB}
		change(rank, &r)
		path := fmt.Sprintf("rank%d.pickle", rank)
		snapshots[path] = r.Snapshot()
		src.Args = append(src.Args, path)
	}
	src.Open = func(path string) (*snapshot.Snapshot, error) { return snapshots[path], nil }
	return src
}

func stats(t *testing.T, src rankfiles.Source) *ranks.Summary {
	s, err := ranks.Stats(t.Context(), src, analysis.StatsOptions{})
	require.NoError(t, err)
	return s
}

// outline returns each finding in a line, with the first of its holders.
func outline(r *ranks.Report) (lines []string) {
	for _, f := range r.Findings {
		line := fmt.Sprintf("%s %v %v", f.Kind, f.Ranks, f.Bytes)
		if len(f.Holds) > 0 {
			line += fmt.Sprintf(": %v in %s", f.Holds[0].Extra, f.Holds[0].Name)
		}
		lines = append(lines, line)
	}
	return lines
}

func TestAHeavyRankAndALeakAtManySizes(t *testing.T) {
	for _, n := range []int{4, 8, 17, 64} {
		for _, unit := range []device.Size{MiB, 96 * MiB, GiB} {
			s := stats(t, job(n, func(rank int, r *ranktest.Rank) {
				r.Weights = 16 * unit
				r.Activations = 16 * unit
				if rank == n-2 {
					r.Logits = 8 * unit
				}
				if rank == 1 {
					r.Leak = unit
				}
			}))
			require.Len(t, s.Findings, 2, s)
			heavy := s.Findings[0]
			assert.Equal(t, n-2, *s.Heaviest.Rank)
			assert.Equal(t, []int{n - 2}, heavy.Ranks)
			assert.Equal(t, 8*unit, heavy.Bytes)
			require.Len(t, heavy.Holds, 1)
			assert.Equal(t, "loss (train.py:4)", heavy.Holds[0].Name)
			assert.Equal(t, 8*unit, heavy.Holds[0].Extra)
			assert.Equal(t, fmt.Sprintf("growth [1] %v", ranktest.Steps*unit), outline(s.Report)[1])
		}
	}
}

func TestFindings(t *testing.T) {
	only := func(chosen int, change func(*ranktest.Rank)) func(int, *ranktest.Rank) {
		return func(rank int, r *ranktest.Rank) {
			if rank == chosen {
				change(r)
			}
		}
	}
	stages := func(width int) func(int, *ranktest.Rank) {
		return func(rank int, r *ranktest.Rank) { r.Activations = device.Size(8-2*(rank/width)) * GiB }
	}
	for name, c := range map[string]struct {
		n      int
		change func(int, *ranktest.Rank)
		want   []string
		says   string
	}{
		"alike":        {8, func(int, *ranktest.Rank) {}, nil, "8 ranks. They are alike, and peak at 3 GiB."},
		"nearly alike": {8, only(0, func(r *ranktest.Rank) { r.Logits = 2 * MiB }), nil, "They are alike"},
		"one":          {1, func(int, *ranktest.Rank) {}, nil, "1 rank."},
		"two": {2, only(1, func(r *ranktest.Rank) { r.Logits = GiB }), []string{"heaviest [1] 1 GiB: 1 GiB in loss (train.py:4)"},
			"Rank 1 peaks at 4 GiB, which is 1 GiB above rank 0."},
		"three": {3, only(0, func(r *ranktest.Rank) { r.Logits = GiB }), []string{"outlier [0] 1 GiB: 1 GiB in loss (train.py:4)"}, "above ranks 1, 2."},
		"a small excess over equal ranks": {8, only(6, func(r *ranktest.Rank) { r.Logits = 32 * MiB }),
			[]string{"outlier [6] 32 MiB: 32 MiB in loss (train.py:4)"}, ""},
		"the first of each machine": {16, func(rank int, r *ranktest.Rank) {
			if rank%8 == 0 {
				r.Logits = GiB
			}
		}, []string{"outlier [0 8] 1 GiB: 1 GiB in loss (train.py:4)"}, "Ranks 0, 8 peak at 4 GiB"},
		"a light rank": {8, only(2, func(r *ranktest.Rank) { r.Activations = 0 }),
			[]string{"heaviest [0 1 3 4 5 6 7] 2 GiB: 2 GiB in forward (train.py:7)"}, "above rank 2."},
		"all leak": {4, func(_ int, r *ranktest.Rank) { r.Leak = 100 * MiB }, []string{"growth [0 1 2 3] 600 MiB"}, "Ranks 0-3 all grow"},
		"all leak, and one faster": {4, func(rank int, r *ranktest.Rank) { r.Leak = device.Size(100+200*(rank/3)) * MiB },
			[]string{"outlier [3] 1.17 GiB: 1.17 GiB in remember (train.py:8)", "growth [0 1 2 3] 1.76 GiB"}, "; rank 3 the most."},
		"a stage on each rank": {4, stages(1), []string{"heaviest [0] 4 GiB: 4 GiB in forward (train.py:7)"}, "as the stages of a pipeline do"},
		"stages of two ranks":  {8, stages(2), []string{"heaviest [0 1] 4 GiB: 4 GiB in forward (train.py:7)"}, "4 groups of neighbours"},
		"an outlier in a light stage": {16, func(rank int, r *ranktest.Rank) {
			stages(4)(rank, r)
			only(9, func(r *ranktest.Rank) { r.Logits = 1536 * MiB })(rank, r)
		}, []string{"heaviest [0 1 2 3] 4 GiB: 4 GiB in forward (train.py:7)", "outlier [9] 1.50 GiB: 1.50 GiB in loss (train.py:4)"}, "above ranks 8, 10, 11."},
		"a failure": {4, only(2, func(r *ranktest.Rank) { r.Failed = 5 * GiB }), []string{"failure [2] 5 GiB"}, "Rank 2 ran out of memory, asking for 5 GiB."},
		"no traces": {4, func(rank int, r *ranktest.Rank) {
			r.NoTrace = true
			r.Weights += device.Size(rank/3) * GiB
		}, []string{"outlier [3] 1 GiB: 1 GiB in init (train.py:4)"}, "Rank 3 holds 2 GiB now"},
		"one without a trace": {4, only(1, func(r *ranktest.Rank) { r.NoTrace = true }), nil, "Note: rank 1: it has no peak to compare"},
		"no stacks": {4, func(rank int, r *ranktest.Rank) {
			r.NoStacks = true
			r.Logits = device.Size(rank/3) * 300 * MiB
		}, []string{"outlier [3] 300 MiB: 300 MiB in blocks of 300 MiB"}, ""},
		"a little on device 0": {8, func(_ int, r *ranktest.Rank) { r.OnDevice0 = 2 * MiB }, nil, "ranks 1-7 also hold up to 2 MiB on another device"},
		"an empty snapshot":    {4, only(3, func(r *ranktest.Rank) { *r = ranktest.Rank{} }), nil, "rank 3: the snapshot holds no memory and no events"},
	} {
		t.Run(name, func(t *testing.T) {
			s := stats(t, job(c.n, c.change))
			assert.Equal(t, c.want, outline(s.Report))
			assert.Contains(t, s.Summary+s.String(), c.says)
			assert.NoError(t, s.Err())
		})
	}
}

func TestBatchesThatVaryMakeNoOutlier(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	const jobs = 20
	for _, n := range []int{8, 16, 64} {
		for range jobs {
			planted := random.IntN(2) == 0
			s := stats(t, job(n, func(rank int, r *ranktest.Rank) {
				r.Activations += device.Size(random.NormFloat64()*50) * MiB
				if planted && rank == 3 {
					r.Logits = GiB
				}
			}))
			var outliers []int
			for _, f := range s.Findings {
				if f.Kind == ranks.Outlier {
					outliers = append(outliers, f.Ranks...)
				}
			}
			if planted {
				assert.Equal(t, []int{3}, outliers, s)
			} else {
				assert.Empty(t, outliers, s)
			}
		}
	}
}

func TestRoundsAreComparedApartAndInTime(t *testing.T) {
	folder := t.TempDir()
	for round, iteration := range []int{5, 10, 15} {
		for rank := range 4 {
			r := ranktest.Rank{Device: rank, Weights: GiB, Activations: device.Size(1+round) * GiB}
			if rank == 1 {
				r.Weights += device.Size(round) * 100 * MiB
			}
			if rank == 2 {
				r.Logits = 512 * MiB
			}
			r.Write(t, folder, fmt.Sprintf("iteration_%d/rank%d_memory_snapshot.pickle", iteration, rank))
		}
	}
	s := stats(t, ranktest.Source(folder))
	assert.Len(t, s.Rows, 12)
	assert.Equal(t, filepath.Join("iteration_15", "rank2_memory_snapshot.pickle"), s.Heaviest.Name)
	assert.Contains(t, s.Findings[0].Message, "Rank 2 (iteration_15) peaks at 4.50 GiB, which is 512 MiB above")
	assert.Contains(t, outline(s.Report), "growth [1] 200 MiB: 200 MiB in init (train.py:4)")

	e, err := ranks.Explain(t.Context(), ranktest.Source(folder), analysis.ExplainOptions{})
	require.NoError(t, err)
	assert.False(t, e.Sound())
	assert.Contains(t, e.Summary, "Something is wrong with rank 1 (iteration_15).")
}

func TestAFileWithoutARankIsNotHeldAgainstTheRanks(t *testing.T) {
	folder := t.TempDir()
	light := ranktest.Rank{Weights: GiB}
	heavy := ranktest.Rank{Weights: 2 * GiB}
	light.Write(t, folder, "rank0.pickle")
	heavy.Write(t, folder, "other.pickle")
	assert.Contains(t, stats(t, ranktest.Source(folder)).Summary, "other.pickle peaks at 2 GiB, which is 1 GiB above rank 0.")

	light.Write(t, folder, "rank1.pickle")
	light.Write(t, folder, "rank2.pickle")
	assert.Empty(t, stats(t, ranktest.Source(folder)).Findings)
}

func TestADeviceThatSomeFilesLack(t *testing.T) {
	s, err := ranks.Stats(t.Context(), job(3, func(int, *ranktest.Rank) {}), analysis.StatsOptions{Device: new(1)})
	require.NoError(t, err)
	assert.ErrorIs(t, s.Err(), analysis.ErrLacks)
	assert.Equal(t, "3 ranks, with no figures for ranks 0, 2.", s.Summary)
}

func TestTopAcrossRanks(t *testing.T) {
	src := job(4, func(rank int, r *ranktest.Rank) {
		if rank == 2 {
			r.Logits = 300 * MiB
			r.Failed = 8 * GiB
		}
	})
	top := func(o analysis.TopOptions) *ranks.Ranking {
		r, err := ranks.Top(t.Context(), src, o)
		require.NoError(t, err)
		return r
	}
	assert.Contains(t, top(analysis.TopOptions{At: analysis.AtPeak}).String(), `
Holders at the peak, across the files:
least  median     most  most on  site
2 GiB   2 GiB    2 GiB  all      forward (train.py:7)
1 GiB   1 GiB    1 GiB  all      init (train.py:4)
    -       -  300 MiB  rank 2   loss (train.py:4)
`)
	assert.Contains(t, top(analysis.TopOptions{At: analysis.AtPeak, N: 1}).String(), "(2 more)")
	assert.Contains(t, outline(top(analysis.TopOptions{By: analysis.BySize}).Report), "outlier [2] 300 MiB: 300 MiB in blocks of 300 MiB")
	assert.Contains(t, top(analysis.TopOptions{At: analysis.AtFailure}).String(), "ranks 0, 1, 3: no request failed")

	bare, err := ranks.Top(t.Context(), job(3, func(rank int, r *ranktest.Rank) { r.NoStacks = rank == 0 }), analysis.TopOptions{})
	require.NoError(t, err)
	assert.Contains(t, bare.String(), "Holders now, across ranks 1, 2:\nleast  median   most  most on  site\n1 GiB   1 GiB  1 GiB  all      init")

	_, err = ranks.Top(t.Context(), job(2, func(int, *ranktest.Rank) {}), analysis.TopOptions{At: analysis.AtFailure})
	assert.ErrorIs(t, err, analysis.ErrLacks)
}

func TestExplainShowsTheRankThatFailed(t *testing.T) {
	e, err := ranks.Explain(t.Context(), job(4, func(rank int, r *ranktest.Rank) {
		switch rank {
		case 1:
			r.Leak = 100 * MiB
		case 2:
			r.Failed = 8 * GiB
		}
	}), analysis.ExplainOptions{})
	require.NoError(t, err)
	assert.False(t, e.Sound())
	assert.Contains(t, e.Summary, "Something is wrong with ranks 1, 2.")
	assert.Contains(t, e.String(), "== rank2.pickle ==\nA request for 8 GiB failed")
}

func decoded(t *testing.T, report any) (fields map[string]any) {
	text, err := json.Marshal(report)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &fields))
	return fields
}

func TestAFileHasTheJSONOfItsOwnReport(t *testing.T) {
	src := job(2, func(_ int, r *ranktest.Rank) { r.Leak = 100 * MiB })
	snap, err := src.Open(src.Args[1])
	require.NoError(t, err)
	must := func(report any, err error) map[string]any {
		require.NoError(t, err)
		return decoded(t, report)
	}
	top := analysis.TopOptions{N: 1, By: analysis.ByStack}
	for _, pair := range [][2]map[string]any{
		{must(analysis.Stats(snap, analysis.StatsOptions{})), must(ranks.Stats(t.Context(), src, analysis.StatsOptions{}))},
		{must(analysis.Top(snap, top)), must(ranks.Top(t.Context(), src, top))},
		{must(analysis.Explain(t.Context(), snap, analysis.ExplainOptions{})), must(ranks.Explain(t.Context(), src, analysis.ExplainOptions{}))},
	} {
		alone := pair[0]
		file := pair[1]["files"].([]any)[1].(map[string]any)
		assert.Subset(t, file, alone)
		assert.Subset(t, file, map[string]any{
			"file": "rank1.pickle", "rank": 1.0, "device": 1.0, "peak_allocated_bytes": float64(3*GiB + 600*MiB), "growth_bytes": float64(600 * MiB),
		})
	}
}

func TestTheOrderOfTheArgumentsDoesNotMatter(t *testing.T) {
	src := job(12, func(rank int, r *ranktest.Rank) { r.Logits = device.Size(rank%3) * GiB })
	want := stats(t, src).String()
	slices.Reverse(src.Args)
	assert.Equal(t, want, stats(t, src).String())
}

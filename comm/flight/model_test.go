package flight_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/flight"
)

// step is a collective of a rank's program.
type step struct{ group, call string }

// simulate runs the programs until none can go on, and returns each rank's script.
// A collective ends when all its ranks are at it with the same call. A host issues up to ahead more.
func simulate(all groups, programs [][]step, ahead int) (scripts []string) {
	next := make([]int, len(programs))
	for moved := true; moved; {
		moved = false
		for rank, program := range programs {
			if next[rank] == len(program) {
				continue
			}
			s := program[next[rank]]
			if slices.ContainsFunc(all[s.group], func(r int) bool { return next[r] == len(programs[r]) || programs[r][next[r]] != s }) {
				continue
			}
			for _, r := range all[s.group] {
				next[r]++
			}
			moved = true
		}
	}
	for rank, program := range programs {
		var words []string
		for i, s := range program[:min(len(program), next[rank]+1+ahead)] {
			words = append(words, s.group+":"+s.call+map[bool]string{true: "?"}[i >= next[rank]])
		}
		scripts = append(scripts, strings.Join(words, " "))
	}
	return scripts
}

var grid = groups{
	"world": {0, 1, 2, 3, 4, 5, 6, 7, 8},
	"row0":  {0, 1, 2}, "row1": {3, 4, 5}, "row2": {6, 7, 8}, "col0": {6, 3, 0}, "col1": {7, 4, 1}, "col2": {8, 5, 2},
}

// plantFaults runs random programs on a 3x3 grid, each with one rank at fault, and passes on the scripts of those that hang.
func plantFaults(t *testing.T, hung func(r *rand.Rand, scripts []string, culprit int, about string)) {
	for seed := range uint64(600) {
		r := rand.New(rand.NewPCG(seed, 0))
		programs := make([][]step, 9)
		for range 12 {
			call, shape := fmt.Sprintf("all-reduce/%d", 4<<r.IntN(3)), r.IntN(3)
			for rank := range programs {
				group := []string{"world", fmt.Sprint("row", rank/3), fmt.Sprint("col", rank%3)}[shape]
				programs[rank] = append(programs[rank], step{group, call})
			}
		}
		ahead := r.IntN(3) * 4
		require.Empty(t, flight.Analyze(run(grid, simulate(grid, programs, ahead)...)...).Findings, "seed %d", seed)

		culprit, at := r.IntN(9), r.IntN(11)
		p := programs[culprit]
		fault := []string{"stops", "is killed", "skips", "swaps", "differs"}[seed%5]
		switch fault {
		case "stops", "is killed":
			programs[culprit] = p[:at]
		case "skips":
			programs[culprit] = slices.Delete(p, at, at+1)
		case "swaps":
			if p[at] == p[at+1] {
				continue
			}
			p[at], p[at+1] = p[at+1], p[at]
		case "differs":
			p[at].call = "all-reduce/2"
		}
		scripts := simulate(grid, programs, ahead)
		if !strings.Contains(strings.Join(scripts, ""), "?") {
			require.Empty(t, flight.Analyze(run(grid, scripts...)...).Findings, "seed %d: a swap that hangs nothing", seed)
			continue
		}
		if fault == "is killed" {
			scripts[culprit] = "-"
		}
		hung(r, scripts, culprit, fmt.Sprintf("seed %d: rank %d %s", seed, culprit, fault))
	}
}

func TestAPlantedFaultIsNamedFirst(t *testing.T) {
	shared := 0
	plantFaults(t, func(_ *rand.Rand, scripts []string, culprit int, about string) {
		report := flight.Analyze(run(grid, scripts...)...)
		require.NotEmpty(t, report.Findings, about)
		first := report.Findings[0]
		assert.False(t, first.Consequence, about)
		assert.Contains(t, first.Suspects, culprit, "%s\n%v", about, report)
		assert.Equal(t, first.Kind == flight.NoDump, len(first.Doubts) > 0, "%s\n%v", about, report)
		if len(first.Suspects) > 1 {
			shared++
		}
	})
	assert.LessOrEqual(t, shared, 2, "only a cycle through three groups leaves a doubt")
}

func TestLostDumpsAndCallsNeverMakeAWrongAnswerSure(t *testing.T) {
	plantFaults(t, func(r *rand.Rand, scripts []string, culprit int, about string) {
		ring := 1 + r.IntN(12)
		for rank, script := range scripts {
			if lost := len(strings.Fields(script)) - ring; lost > 0 {
				scripts[rank] += fmt.Sprint(" drop:", lost)
			}
		}
		for range r.IntN(5) {
			scripts[r.IntN(len(scripts))] = "-"
		}
		report := flight.Analyze(run(grid, scripts...)...)
		if len(report.Findings) > 0 && len(report.Findings[0].Doubts) == 0 {
			assert.Contains(t, report.Findings[0].Suspects, culprit, "%s\n%q\n%v", about, scripts, report)
		}
	})
}

// bigJob has 1,000 ranks with 2,048 operations each, of which the last few wait for rank 617.
func bigJob(waiting int) (dumps []*flight.Dump) {
	const size, ring, culprit = 1000, 2048, 617
	all := groups{"a": make([]int, size)}
	for rank := range size {
		all["a"][rank] = rank
	}
	done := strings.Repeat("a:all-reduce ", ring-waiting)
	others := record(all, 0, done+strings.Repeat("a:all-reduce? ", waiting))[0]
	for rank := range size {
		d := *others // sharing the operations, to save memory
		d.Recorder, d.Groups = fmt.Sprint("r", rank), slices.Clone(d.Groups)
		d.Groups[0].Rank = rank
		dumps = append(dumps, &d)
	}
	dumps[culprit] = record(all, culprit, done)[0]
	return dumps
}

func TestAThousandRanks(t *testing.T) {
	r := flight.Analyze(bigJob(8)...)
	assert.Equal(t, "absent a#2041 [617]", summary(r))
	assert.Contains(t, r.String(), "Waiting: ranks 0-616, 618-999.")
}

func TestALongReportIsCutShort(t *testing.T) {
	all, scripts := groups{}, make([]string, 30)
	for i := range 15 {
		name := fmt.Sprint("g", i)
		all[name], scripts[2*i] = []int{2 * i, 2*i + 1}, name+":barrier?"
	}
	r := flight.Analyze(run(all, scripts...)...)
	assert.Len(t, r.Findings, 15)
	assert.Equal(t, 10, strings.Count(r.String(), "absent:"))
	assert.Contains(t, r.String(), "(5 more)")
}

func BenchmarkAnalyze(b *testing.B) {
	for _, waiting := range []int{8, 2048} {
		b.Run(fmt.Sprint(waiting, "-waiting"), func(b *testing.B) {
			dumps := bigJob(waiting)
			b.ReportAllocs()
			for b.Loop() {
				flight.Analyze(dumps...)
			}
		})
	}
}

// Scripts of random words contradict each other in every way.
func TestAnyDumpsGiveACauseFirst(t *testing.T) {
	all := groups{"a": {0, 1, 2}, "b": {2, 0, 1}, "u": {0, 1, 2}}
	calls := []string{"barrier", "all-reduce", "own", "send@0", "send@1", "recv@0", "recv@1", "recv@2"}
	for seed := range uint64(3000) {
		r := rand.New(rand.NewPCG(seed, 1))
		pick := func(words ...string) string { return words[r.IntN(len(words))] }
		scripts := make([]string, 3)
		for rank := range scripts {
			for i := range r.IntN(7) {
				group := pick("a", "a", "b", "u")
				operation := pick("", "", "+") + group + ":" + pick(calls...) + pick("", "?", "?", "!", "#", "~")
				scripts[rank] += " " + pick(operation, operation, operation, pick("fail:", "abort:", "end:", "close:")+group, fmt.Sprint("dump t:", i+1))
			}
			scripts[rank] = pick("-", scripts[rank], scripts[rank], scripts[rank])
		}
		report := flight.Analyze(run(all, scripts...)...)
		for i, f := range report.Findings {
			require.False(t, i == 0 && f.Consequence, "%q\n%v", scripts, report)
			require.NotRegexp(t, `ranks( |$)([^\da-z]|$)|%!`, strings.Join(append(f.Details, f.Message), "."), "%q", scripts)
		}
	}
}

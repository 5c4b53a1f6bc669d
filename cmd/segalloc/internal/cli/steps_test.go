package cli_test

import (
	"encoding/json"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/analysis"
)

const annotatedTraining = "../../../../internal/analysis/category/testdata/mlp.pickle.gz"

func decodeRun[R any](t *testing.T, args ...string) (report R) {
	code, stdout, stderr := run(t, "", append(args, "--json")...)
	require.Zero(t, code, stderr)
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	return report
}

func TestTheEventsOfAStepLeadToTopAndDiff(t *testing.T) {
	table := decodeRun[analysis.StepTable](t, "steps", annotatedTraining)
	require.Len(t, table.Steps, 4)
	step := table.Steps[1]
	start, peak := strconv.Itoa(step.StartMoment), strconv.Itoa(step.PeakMoment)

	ranking := decodeRun[analysis.Ranking](t, "top", annotatedTraining, "--at", peak, "--by", "phase")
	assert.Equal(t, step.Peak, ranking.Allocated)
	assert.Equal(t, "## backward ##", ranking.Phases[0].Name)
	assert.Equal(t, step.Peak, ranking.Phases[0].Peak)

	difference := decodeRun[analysis.Difference](t, "diff", annotatedTraining, "--from", start, "--at", peak, "--by", "category")
	assert.Equal(t, step.Peak-step.Start, difference.Change.Allocated)
	assert.ElementsMatch(t, []string{"activations", "temporaries"}, []string{difference.Grew[0].Name, difference.Grew[1].Name})
}

func TestMistakesWithMomentsAndSteps(t *testing.T) {
	for _, c := range []struct {
		args    []string
		code    int
		message string
	}{
		{[]string{"top", oom, "--at", "-3"}, 2, "or give a number of events"},
		{[]string{"top", oom, "--at", "12", "--peak"}, 2, "name different moments"},
		{[]string{"top", oom, "--at", "99"}, 4, "has only 33 events"},
		{[]string{"diff", oom, "--at", "peak"}, 2, "accepts 2 arg(s)"},
		{[]string{"steps", annotatedTraining, "-n", "-1"}, 2, "must not be negative"},
	} {
		code, _, stderr := run(t, "", c.args...)
		assert.Equal(t, c.code, code, c.args)
		assert.Contains(t, stderr, c.message)
	}
}

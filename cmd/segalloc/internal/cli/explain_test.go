package cli_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
	"github.com/segalloc/segalloc/internal/analysis"
)

func TestExplain(t *testing.T) {
	const healthy = "../../../../snapshot/snapfile/testdata/expandable.pickle"
	for _, c := range []struct {
		args   []string
		status int
		text   string
	}{
		{[]string{oom}, 0, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n"},
		{[]string{oom, "--check", "--limit", "2GiB"}, 3, "under a limit of 2 GiB"},
		{[]string{healthy, "--check"}, 0, "Nothing is wrong"},
		{[]string{healthy, "--check", "--limit", "1GiB"}, 3, "would not fit"},
		{[]string{healthy, "--request", "4GiB", "--limit", "2GiB"}, 0, "A request for 4 GiB failed"},
		{[]string{oom, "--device", "1"}, 4, "nothing of device 1"},
		{[]string{oom, "--limit", "lots"}, 2, "--limit"},
	} {
		var out strings.Builder
		assert.Equal(t, c.status, cli.Run(t.Context(), append([]string{"explain"}, c.args...), nil, &out, &out), c.args)
		assert.Contains(t, out.String(), c.text)
	}
}

func TestExplainReadsStandardInputAndPrintsJSON(t *testing.T) {
	file, err := os.ReadFile(oom)
	require.NoError(t, err)
	var out strings.Builder
	require.Zero(t, cli.Run(t.Context(), []string{"explain", "-", "--json"}, strings.NewReader(string(file)), &out, &out))
	var e analysis.Explanation
	require.NoError(t, json.Unmarshal([]byte(out.String()), &e))
	assert.Len(t, e.Findings[0].Blocks, 4)
}

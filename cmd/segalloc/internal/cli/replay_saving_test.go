package cli_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
)

func TestReplayClaimsASavingOnlyIfItCanReproduceTheRecording(t *testing.T) {
	for _, c := range []struct{ file, policy, want string }{
		{"retries", "tight", "less than recorded"},
		{"retries", "torch", "The same as recorded, to the byte"},
		{"modelled/warm-cache", "torch", "About the same as recorded"},
		{"modelled/warm-cache", "lean", "with it, the peak is 9.88 GiB"},
		{"warm-cache", "torch", "cannot be compared: in a replay, the recorded allocator itself reserves 1.66 GiB"},
		{"warm-cache", "lean", "cannot be compared"},
		{"modelled/mempool", "torch", "cannot be compared"},
	} {
		var out strings.Builder
		args := []string{"replay", "../../../../internal/analysis/testdata/" + c.file + ".pickle.gz", "--backend", "sim", "--policy", c.policy}
		require.Zero(t, cli.Run(t.Context(), args, nil, &out, &out), out.String())
		assert.Contains(t, out.String(), c.want)
	}
}

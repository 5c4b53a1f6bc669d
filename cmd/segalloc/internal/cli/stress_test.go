package cli_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/cli"
)

func TestStressJSON(t *testing.T) {
	code, stdout, stderr := run(t, "", strings.Fields("stress --backend sim --duration 100ms --goroutines 3 --seed 7 --faults --json")...)
	require.Zero(t, code, "%s%s", stdout, stderr)
	assert.True(t, strings.HasPrefix(stderr, "seed 7\n"), stderr)
	var got map[string]any
	require.NoError(t, json.Unmarshal([]byte(stdout), &got))
	assert.Contains(t, got["activities"], map[string]any{"name": "audit", "done": 2 * got["rounds"].(float64), "failed": 0.0})
	for _, varies := range []string{"ops", "elapsed_ns", "rounds"} {
		assert.Positive(t, got[varies], varies)
		delete(got, varies)
	}
	delete(got, "activities")
	fixed, err := json.Marshal(got)
	require.NoError(t, err)
	assert.JSONEq(t, `{
		"backend": "sim", "communicator": "local", "ranks": 2, "goroutines": 3, "faults": true, "seed": 7, "limit_bytes": 117440512,
		"corruptions": 0, "leaked_segments": 0, "leaked_registrations": 0, "violations": 0, "findings": [], "interrupted": false,
		"notes": ["sim holds no data, so the order of work was checked, and not its bytes"]}`, string(fixed))
}

func TestAnInterruptedStressRunReports(t *testing.T) {
	needsNoGPU(t)
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	var out, errOut strings.Builder
	assert.Equal(t, 130, cli.Run(ctx, []string{"stress", "--duration", "1h"}, nil, &out, &errOut), errOut.String())
	assert.Regexp(t, `(?s)^seed +\d+\nback end +host.*local, 2 ranks.*there is no GPU.*\ncollective .*; interrupted\n0 corruptions, .* 0 violations\n$`, out.String())
}

func TestStressMistakes(t *testing.T) {
	for _, line := range []string{"--backend tpu", "--duration 0s", "--duration 5", "--goroutines 0", "--backend sim --goroutines 5000", "--seed -1", "extra"} {
		code, _, stderr := run(t, "", append([]string{"stress"}, strings.Fields(line)...)...)
		assert.Equal(t, 2, code, "%s: %s", line, stderr)
	}
	needsNoGPU(t)
	code, _, stderr := run(t, "", "stress", "--backend", "cuda")
	assert.Equal(t, 1, code)
	assert.Contains(t, stderr, "CUDA is not available")
}

package cli_test

import (
	"encoding/json"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/version"
)

// What real builds say of their version and commit is tested in e2e/install.
func TestVersion(t *testing.T) {
	build := version.Current()
	for _, name := range []string{"version", "--version"} {
		code, stdout, stderr := run(t, "", name)
		require.Zero(t, code, stderr)
		assert.Regexp(t, `^segalloc  \S+\n`, stdout)
		assert.Contains(t, stdout, runtime.Version()+" for "+runtime.GOOS+"/"+runtime.GOARCH+"\n")
		assert.Contains(t, stdout, map[bool]string{true: "NVML      yes", false: "NVML      no"}[build.NVML])
		assert.Contains(t, stdout, "snapshot 1, flight dump 1\n")

		code, stdout, stderr = run(t, "", name, "--json")
		require.Zero(t, code, stderr)
		var got map[string]any
		require.NoError(t, json.Unmarshal([]byte(stdout), &got))
		delete(got, "commit")
		assert.Equal(t, map[string]any{
			"version": build.Version, "modified": build.Modified, "go": runtime.Version(), "os": runtime.GOOS, "arch": runtime.GOARCH,
			"nvml": build.NVML, "snapshot_format": 1.0, "flight_format": 1.0,
		}, got)

		code, _, _ = run(t, "", name, "more")
		assert.Equal(t, 2, code)
	}
}

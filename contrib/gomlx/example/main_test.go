package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/contrib/gomlx/internal/gomlxtest"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Run(func() { gomlxtest.Main(m) }) }

func TestItTrainsAloneWithAProgressBar(t *testing.T) {
	gomlxtest.Backends(t, func(t *testing.T, config string) {
		if gomlxtest.IsChild() {
			*steps, *layers, *dump = 8, 1, filepath.Join(t.TempDir(), "snapshot.json")
			require.NoError(t, run())
			assert.FileExists(t, *dump)
			return
		}
		output, err := gomlxtest.Command(t, "GOMLX_BACKEND="+config).CombinedOutput()
		require.NoError(t, err, "%s", output)
		for _, want := range []string{"100%", "GPU memory", "rank 0 of 1: loss"} {
			assert.Contains(t, string(output), want)
		}
	})
}

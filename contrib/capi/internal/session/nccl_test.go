package session

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm/nccl"
)

func TestOnlyAnNCCLThatTheProgramHasLoadedIsUsed(t *testing.T) {
	path := filepath.Join(t.TempDir(), "libother.so")
	output, err := exec.CommandContext(t.Context(), "cc", "-shared", "-o", path, "-x", "c", "/dev/null").CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Setenv(nccl.PathVariable, path)

	var library NCCL
	_, err = library.AsyncError(1)
	assert.ErrorIs(t, err, nccl.ErrNotFound)
	assert.ErrorContains(t, err, "the program has not loaded "+path)

	_, err = purego.Dlopen(path, purego.RTLD_LAZY)
	require.NoError(t, err)
	_, err = library.AsyncError(1)
	assert.ErrorContains(t, err, "is some other library", "a library that is loaded gets as far as the check of its version")
}

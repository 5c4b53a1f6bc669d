package abitest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheCExample(t *testing.T) {
	program := compile(t, module+"/example/main.c", linkTo(prefix))
	for _, backend := range []string{"host", "sim"} {
		dir := t.TempDir()
		output := run(t, dir, program, backend, "memory.pickle")
		assert.Regexp(t, "^100 blocks on "+backend+" reserved at most (64|128) MiB\n", output)
		assert.Contains(t, output, "cannot allocate 2 GiB under a limit of 1 GiB")
		assert.FileExists(t, filepath.Join(dir, "memory.pickle"))
	}
}

func TestTheRustExample(t *testing.T) {
	if rustc == "" {
		t.Skip("there is no Rust compiler")
	}
	program := filepath.Join(t.TempDir(), "program")
	run(t, ".", rustc, "--edition=2021", "-Dwarnings", "-L", prefix+"/lib", "-Clink-arg=-Wl,-rpath,"+prefix+"/lib", "-o", program, module+"/example/main.rs")
	output := run(t, ".", program, "host")
	assert.Contains(t, output, "the second block has the first one's address: true\n")
	assert.Contains(t, output, "cannot allocate 2 GiB under a limit of 1 GiB")
}

func TestTheGuidesProgram(t *testing.T) {
	programs := find("(?s)```c\n(#include.*?)```", read(t, module+"/README.md"))
	require.Len(t, programs, 1)
	source := filepath.Join(t.TempDir(), "main.c")
	require.NoError(t, os.WriteFile(source, []byte(programs[0]), 0o600))
	assert.Equal(t, "67108864 bytes reserved\n", run(t, ".", compile(t, source, linkTo(prefix))))
}

func TestTheBenchmarkRuns(t *testing.T) {
	assert.Regexp(t, `(?m)^host +1 +\d+\.\d$`, run(t, ".", compile(t, module+"/bench/main.c", linkTo(prefix)), "host", "1000"))
}

//go:build linux || darwin

package atomicfile

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// writers has the two ways to write a file, so that the tests reach the drafts on any file system.
var writers = map[string]func(path string, write func(io.Writer) error) error{
	"usual": Replace,
	"draft": func(path string, write func(io.Writer) error) error {
		return replaceByDraft(filepath.Dir(path), path, ownerOnly, write)
	},
}

// TestMain makes the test binary a writer that stops halfway until its input ends, if the environment asks for one.
func TestMain(m *testing.M) {
	write := writers[os.Getenv("ATOMICFILE_WRITER")]
	if write == nil {
		m.Run()
		return
	}
	err := write(os.Args[1], func(w io.Writer) error {
		_, _ = io.WriteString(w, "half")
		fmt.Println("halfway")
		_, err := io.Copy(w, os.Stdin)
		return err
	})
	if err != nil {
		os.Exit(1)
	}
}

func startWriter(t *testing.T, way, path string) (cmd *exec.Cmd, input io.Closer) {
	cmd = exec.CommandContext(t.Context(), os.Args[0], path)
	cmd.Env = append(os.Environ(), "ATOMICFILE_WRITER="+way)
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return cmd, input
}

func kill(t *testing.T, cmd *exec.Cmd) {
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
}

func namesIn(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func nothing(io.Writer) error { return nil }

func TestAKilledWriterLeavesNoFile(t *testing.T) {
	dir := t.TempDir()
	probe := createUnnamed(dir)
	if probe == nil {
		t.Skip("the file system has no files without a name")
	}
	require.NoError(t, probe.Close())
	cmd, _ := startWriter(t, "usual", dir+"/a")
	kill(t, cmd)
	assert.Empty(t, namesIn(t, dir))
}

func TestOnlyTheDraftsOfKilledWritersAreRemoved(t *testing.T) {
	for way, write := range writers {
		t.Run(way, func(t *testing.T) {
			dir := t.TempDir()
			// The first two are not locked here, like the drafts of writers on another machine.
			kept := []string{".segalloc-0123456789abcdef-AAAA.tmp", ".segalloc-123.tmp", "next"}
			for _, name := range kept {
				require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, ownerOnly))
			}
			alive, input := startWriter(t, "draft", dir+"/alive")
			killed, _ := startWriter(t, "draft", dir+"/killed")
			kill(t, killed)
			require.Len(t, namesIn(t, dir), len(kept)+2)

			require.NoError(t, write(dir+"/next", nothing))
			require.NoError(t, input.Close())
			require.NoError(t, alive.Wait())
			assert.ElementsMatch(t, append(kept, "alive"), namesIn(t, dir))
		})
	}
}

func TestWritersSideBySideAllSucceed(t *testing.T) {
	dir, results := t.TempDir(), make(chan error)
	const each = 100
	for _, write := range writers {
		for range each {
			go func() { results <- write(dir+"/a", nothing) }()
		}
	}
	for range each * len(writers) {
		assert.NoError(t, <-results)
	}
	assert.Equal(t, []string{"a"}, namesIn(t, dir))
}

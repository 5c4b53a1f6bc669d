package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// openTerminal returns a new pseudo-terminal, and its other end.
func openTerminal(t *testing.T) (terminal, screen *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	if err != nil {
		t.Skip(err)
	}
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetInt(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err = os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = terminal.Close(), screen.Close() })
	return terminal, screen
}

func TestATerminalIsNoFile(t *testing.T) {
	terminal, _ := openTerminal(t)
	for args, want := range map[string]string{
		"stats -":                    "standard input is a terminal",
		"replay -":                   "standard input is a terminal",
		"convert x --to pickle":      "standard output is a terminal",
		"convert x --to pprof":       "standard output is a terminal",
		"convert x --to json --gzip": "standard output is a terminal",
	} {
		var stderr strings.Builder
		assert.Equal(t, exitUsage, Run(t.Context(), strings.Fields(args), terminal, terminal, &stderr))
		assert.Contains(t, stderr.String(), want)
	}
	null, err := os.Open(os.DevNull)
	require.NoError(t, err)
	assert.False(t, isTerminal(null))
	assert.NoError(t, null.Close())
}

const recording = "../../../../snapshot/snapfile/testdata/oom.pickle"

func TestATerminalIsNoFileByItsName(t *testing.T) {
	terminal, _ := openTerminal(t)
	for _, stdout := range []io.Writer{terminal, io.Discard} {
		for _, args := range []string{"convert --to pickle", "replay --backend sim"} {
			var stderr strings.Builder
			assert.Equal(t, exitUsage, Run(t.Context(), append(strings.Fields(args), recording, "-o", terminal.Name()), nil, stdout, &stderr))
			assert.Contains(t, stderr.String(), "is a terminal")
		}
	}
}

func TestNoReportFollowsAFileOnStandardOutputByAnotherName(t *testing.T) {
	for _, args := range []string{"convert --to json", "replay --backend sim"} {
		stdout, err := os.Create(t.TempDir() + "/out")
		require.NoError(t, err)
		assert.Zero(t, Run(t.Context(), append(strings.Fields(args), recording, "-o", fmt.Sprint("/dev/fd/", stdout.Fd())), nil, stdout, io.Discard))
		require.NoError(t, stdout.Close())
		assert.Zero(t, Run(t.Context(), []string{"stats", stdout.Name()}, nil, io.Discard, io.Discard), args)
	}
}

func TestASilentPipeShowsProgressAndCanBeCancelled(t *testing.T) {
	t.Setenv("TERM", "xterm")
	terminal, screen := openTerminal(t)
	silent, w := io.Pipe()
	defer func() { assert.NoError(t, w.Close()) }()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	code := make(chan int)
	go func() { code <- Run(ctx, []string{"stats", "-"}, silent, io.Discard, terminal) }()
	const want = eraseLine + "reading standard input"
	shown := make([]byte, len(want))
	_, err := io.ReadFull(screen, shown)
	require.NoError(t, err)
	assert.Equal(t, want, string(shown))
	cancel()
	assert.Equal(t, exitFailure, <-code)
}

func TestProgress(t *testing.T) {
	for taken, want := range map[time.Duration]string{
		progressDelay - 1: "",
		progressDelay + 1: eraseLine + `readin...me\x1b  25% 0.3s` + eraseLine,
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			p := showProgress(&out, 26, "reading a long name\x1b")
			p.update(1, 4)
			time.Sleep(taken)
			p.stop()
			p.stop()
			assert.Equal(t, want, out.String())
		})
	}
}

func TestASignalDuringAWriteLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	cmd := &cobra.Command{}
	cmd.SetContext(t.Context())
	_, err := writeOutput(cmd, dir+"/out", func(w io.Writer) (err error) {
		require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
		for ; err == nil; time.Sleep(time.Millisecond) {
			_, err = w.Write([]byte("part"))
		}
		return err
	})
	assert.Equal(t, exitInterrupted, exitCode(err))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

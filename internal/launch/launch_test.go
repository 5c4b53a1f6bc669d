package launch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/testenv"
)

// TestMain is also a launcher that a test can kill.
func TestMain(m *testing.M) {
	if script := os.Getenv("LAUNCH_TEST_SCRIPT"); script != "" {
		c := shell(2, script)
		c.Stdout, c.Stderr = os.Stdout, os.Stderr
		fmt.Println(Run(context.Background(), c))
		return
	}
	testenv.Run(func() {
		if err := provideSleep(); err != nil {
			panic(err)
		}
		m.Run()
	})
}

// provideSleep puts a sleep on PATH that lasts until the tests end, so that they need no program but sh.
// It reads from a named pipe that this process holds open.
func provideSleep() error {
	dir := os.TempDir()
	pipe := filepath.Join(dir, "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		return err
	}
	if _, err := syscall.Open(pipe, syscall.O_RDWR|syscall.O_CLOEXEC, 0); err != nil {
		return err
	}
	script := fmt.Appendf(nil, "#!/bin/sh\nread line <%q\n", pipe)
	return errors.Join(os.WriteFile(filepath.Join(dir, "sleep"), script, 0o700), os.Setenv("PATH", dir+":"+os.Getenv("PATH")))
}

// shell has a grace that no test outlasts.
func shell(ranks int, script string) Config {
	return Config{Command: []string{"sh", "-c", script}, Ranks: ranks, Grace: time.Hour}
}

func run(t *testing.T, c Config) (stdout []string, stderr string, err error) {
	var out, errOut strings.Builder
	c.Stdout, c.Stderr = &out, &errOut
	err = Run(t.Context(), c)
	return slices.Sorted(strings.Lines(out.String())), errOut.String(), err
}

// background returns once each rank has printed a line of process ids. wait returns all later output.
func background(ctx context.Context, t *testing.T, c Config) (pids []int, wait func() (string, error)) {
	out, in := io.Pipe()
	c.Stdout, c.Stderr = in, in
	result := make(chan error, 1)
	go func() { result <- errors.Join(Run(ctx, c), in.Close()) }()
	lines := bufio.NewReader(out)
	return readPids(t, lines, c.Ranks), func() (string, error) {
		rest, _ := io.ReadAll(lines)
		return string(rest), <-result
	}
}

func readPids(t *testing.T, lines *bufio.Reader, ranks int) (pids []int) {
	for range ranks {
		line, err := lines.ReadString('\n')
		require.NoError(t, err)
		for field := range strings.FieldsSeq(line) {
			pid, err := strconv.Atoi(field)
			require.NoError(t, err)
			pids = append(pids, pid)
		}
	}
	return pids
}

// stateOf is a letter of ps, or empty for no process.
func stateOf(pid int) string {
	if runtime.GOOS == "linux" { // A small container has no ps.
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		_, state, _ := strings.Cut(string(stat), ") ")
		return state[:min(1, len(state))]
	}
	state, _ := exec.Command("ps", "-o", "state=", "-p", strconv.Itoa(pid)).Output()
	return string(state[:min(1, len(state))])
}

func awaitState(t *testing.T, pids []int, states ...string) {
	t.Helper()
	require.NotEmpty(t, stateOf(os.Getpid()), "the state of a process cannot be read")
	for _, pid := range pids {
		require.Eventually(t, func() bool { return slices.Contains(states, stateOf(pid)) }, time.Minute, 5*time.Millisecond)
	}
}

func assertFailure(t *testing.T, err error, status int, text string) {
	t.Helper()
	var failure *Error
	require.ErrorAs(t, err, &failure)
	assert.Equal(t, status, failure.Status)
	assert.ErrorContains(t, err, text)
}

func TestVariables(t *testing.T) {
	for _, name := range []string{"RANK", "TORCHELASTIC_RUN_ID", "SEGALLOC_MASTER", "SEGALLOC_SECRET", "KEPT"} {
		t.Setenv(name, "outer")
	}
	out, _, err := run(t, shell(2, `echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $KEPT $TORCHELASTIC_RUN_ID $SEGALLOC_MASTER`))
	require.NoError(t, err)
	assert.Equal(t, []string{"0 0 2 2 127.0.0.1 outer\n", "1 1 2 2 127.0.0.1 outer\n"}, out)

	secrets := shell(2, `echo $SEGALLOC_SECRET`)
	one, _, _ := run(t, secrets)
	other, _, _ := run(t, secrets)
	assert.Equal(t, one[0], one[1])
	assert.NotEqual(t, one[0], other[0])
}

func TestLinesStayWhole(t *testing.T) {
	t.Parallel()
	c := shell(3, `i=0; while [ $((i += 1)) -le 200 ]; do printf $RANK; printf -- -$RANK; echo; done; printf 'no\rend' >&2`)
	c.Prefix = true
	out, stderr, err := run(t, c)
	require.NoError(t, err)
	assert.Len(t, out, 600)
	assert.Equal(t, []string{"[0] 0-0\n", "[1] 1-1\n", "[2] 2-2\n"}, slices.Compact(out))
	assert.Equal(t, []string{"[0] no\rend\n", "[1] no\rend\n", "[2] no\rend\n"}, slices.Sorted(strings.Lines(stderr)))
}

func TestAnEndlessLineIsBroken(t *testing.T) {
	t.Parallel()
	out, _, err := run(t, shell(1, fmt.Sprintf("printf %%%ds x", 2*maxLine+5)))
	require.NoError(t, err)
	require.Len(t, out, 3)
	assert.Equal(t, []int{maxLine + 1, maxLine + 1, 6}, []int{len(out[0]), len(out[1]), len(out[2])})
}

func TestLostOutputIsAnError(t *testing.T) {
	t.Parallel()
	out, in := io.Pipe()
	require.NoError(t, out.Close())
	c := shell(1, "echo")
	c.Stdout, c.Stderr = in, in
	assert.ErrorIs(t, Run(t.Context(), c), io.ErrClosedPipe)
}

func TestOneFailureEndsAll(t *testing.T) {
	t.Parallel()
	_, stderr, err := run(t, shell(3, `[ $RANK = 1 ] && exit 7; exec sleep 600`))
	assertFailure(t, err, 7, "rank 1 exited with status 7")
	assert.Empty(t, stderr)
}

func TestStoppedRanksAndGrandchildrenEnd(t *testing.T) {
	t.Parallel()
	pids, wait := background(t.Context(), t, shell(3, `sleep 600 & echo $$ $!; wait`))
	require.NoError(t, syscall.Kill(-pids[0], syscall.SIGSTOP))
	awaitState(t, pids[:2], "T")
	require.NoError(t, syscall.Kill(pids[2], syscall.SIGKILL))
	_, err := wait()
	assertFailure(t, err, 137, "was killed by SIGKILL")
	awaitState(t, pids, "", "Z")
}

const stubborn = `trap '' TERM INT; echo $$; exec sleep 600`

func TestTheStubbornAreKilledAfterTheGrace(t *testing.T) {
	t.Parallel()
	c := shell(1, stubborn)
	c.Grace = 20 * time.Millisecond
	ctx, cancel := context.WithCancel(t.Context())
	pids, wait := background(ctx, t, c)
	cancel()
	out, err := wait()
	assert.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, "segalloc: rank 0 did not end on SIGTERM, and is killed\n", out)
	awaitState(t, pids, "")
}

func TestSignals(t *testing.T) {
	t.Parallel()
	signals := make(chan os.Signal, 1)
	c := shell(2, `trap 'echo caught; exit 0' USR1; echo $$; while :; do :; done`)
	c.Signals = signals
	_, wait := background(t.Context(), t, c)
	signals <- syscall.SIGUSR1
	out, err := wait()
	assertFailure(t, err, 128+int(syscall.SIGUSR1), "ended by SIGUSR1")
	assert.Equal(t, "caught\ncaught\n", out)

	c.Command[2] = stubborn
	_, wait = background(t.Context(), t, c)
	go func() {
		for t.Context().Err() == nil {
			select {
			case signals <- syscall.SIGINT:
			case <-t.Context().Done():
			}
		}
	}()
	out, err = wait()
	assertFailure(t, err, 130, "ended by SIGINT")
	assert.Contains(t, out, "rank 1 did not end on SIGINT")
}

// timeout(1) signals its child and then its group. A scheduler signals the ranks as well as the launcher.
func TestOneRequestToEndKeepsTheGrace(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		failed  bool
		signals int
	}{"sent twice": {false, 2}, "after a failure": {true, 1}} {
		s := newSupervisor(Config{})
		if c.failed {
			s.end(&Error{Status: 1}, syscall.SIGTERM)
		}
		now := time.Now()
		for range c.signals {
			s.onSignal(syscall.SIGTERM, now)
		}
		assert.NoError(t, s.killing.Err(), name)
		s.onSignal(syscall.SIGTERM, now.Add(time.Second))
		assert.Error(t, s.killing.Err(), name)
	}
}

// stalled is a reader that has stopped reading, as a pager does.
type stalled struct {
	ctx     context.Context
	reached func()
}

func (s stalled) Write(p []byte) (int, error) {
	s.reached()
	<-s.ctx.Done()
	return len(p), nil
}

func TestStalledOutputHoldsUpNothing(t *testing.T) {
	t.Parallel()
	pidFile := filepath.Join(t.TempDir(), "pid")
	c := shell(2, `[ $RANK = 0 ] && exit 1; trap '' TERM; printf $$ >`+pidFile+`; echo; exec sleep 600`)
	signals := make(chan os.Signal, 1)
	written, reached := context.WithCancel(t.Context())
	c.Stdout, c.Stderr = io.Discard, stalled{t.Context(), reached}
	c.Signals, c.Tolerate, c.Grace = signals, 1, time.Millisecond
	result := make(chan error, 1)
	go func() { result <- Run(t.Context(), c) }()
	<-written.Done()
	var pid int
	require.Eventually(t, func() bool {
		text, _ := os.ReadFile(pidFile)
		pid, _ = strconv.Atoi(string(text))
		return pid != 0
	}, time.Minute, time.Millisecond)

	signals <- syscall.SIGTERM
	awaitState(t, []int{pid}, "")
	err := <-result
	assertFailure(t, err, 143, "output was lost")
}

func TestAClosedPipeEndsTheJobInGoodOrder(t *testing.T) {
	t.Parallel()
	out, in, err := os.Pipe()
	require.NoError(t, err)
	require.NoError(t, out.Close())
	var stderr strings.Builder
	c := shell(1, `trap 'echo saved >&2; exit' TERM; while :; do echo; done`)
	c.Stdout, c.Stderr = in, &stderr
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	assertFailure(t, Run(ctx, c), 141, "broken pipe")
	assert.NoError(t, ctx.Err())
	assert.Equal(t, "saved\n", stderr.String())
	assert.NoError(t, in.Close())
}

func TestTolerate(t *testing.T) {
	t.Parallel()
	c := shell(3, `[ $RANK = 0 ] && kill -9 $$; echo done`)
	c.Tolerate = 1
	out, stderr, err := run(t, c)
	require.NoError(t, err)
	assert.Equal(t, []string{"done\n", "done\n"}, out)
	assert.Equal(t, "segalloc: rank 0 was killed by SIGKILL; the others go on\n", stderr)

	c.Command[2] = `[ $RANK = 2 ] && exec sleep 600; exit 5`
	_, _, err = run(t, c)
	assertFailure(t, err, 5, "exited with status 5")
}

func TestAProcessThatLeavesItsGroupDoesNotHoldTheLauncher(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("setsid"); err != nil {
		t.Skip(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	pids, wait := background(ctx, t, shell(1, `setsid sh -c 'echo $$; exec sleep 600' & wait`))
	cancel()
	_, err := wait()
	assert.ErrorIs(t, err, context.Canceled)
	assert.NoError(t, syscall.Kill(pids[0], syscall.SIGKILL))
}

// This test must not be parallel: the launcher would take the ranks of other tests for orphans.
func TestProcessesThatLeaveTheirGroupEndWithTheJob(t *testing.T) {
	if _, err := exec.LookPath("setsid"); err != nil || runtime.GOOS != "linux" {
		t.Skip("it needs Linux and setsid")
	}
	for daemon, grace := range map[string]time.Duration{
		`trap "echo saved; exit" TERM; sleep 600 & echo $$ $!; wait`: time.Hour,
		`trap "" TERM; sleep 600 & echo $$ $!; wait`:                 time.Millisecond,
	} {
		c := shell(1, `setsid sh -c '`+daemon+`' & wait`)
		c.EndOrphans, c.Grace = true, grace
		ctx, cancel := context.WithCancel(t.Context())
		pids, wait := background(ctx, t, c)
		cancel()
		output, err := wait()
		assert.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, grace == time.Hour, strings.Contains(output, "saved"), output)
		for _, pid := range pids {
			assert.Empty(t, stateOf(pid), daemon)
		}
	}
}

func TestPythonDoesNotKeepItsOutputInABuffer(t *testing.T) {
	valueFrom := func(inherited ...string) []string {
		env := (&exec.Cmd{Env: environment(inherited, 1, 0, 0)}).Environ()
		return slices.DeleteFunc(env, func(v string) bool { return !strings.HasPrefix(v, "PYTHON") })
	}
	assert.Equal(t, []string{"PYTHONUNBUFFERED=1"}, valueFrom())
	assert.Equal(t, []string{"PYTHONUNBUFFERED="}, valueFrom("PYTHONUNBUFFERED="))
}

// slow is a reader that takes a while over each line.
type slow struct{}

func (slow) Write(p []byte) (int, error) {
	time.Sleep(linger / 2)
	return len(p), nil
}

func TestASlowReaderGetsAllOutputAfterASignal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSupervisor(Config{})
		defer s.killNow()
		s.onSignal(syscall.SIGTERM, time.Now())
		s.writing.Go(func() {
			for range 100 {
				s.out.write(slow{}, nil)
			}
		})
		assert.NoError(t, s.flush(t.Context()))
		assert.EqualValues(t, 100, s.out.lines.Load())
	})
}

func TestNothingOutlivesAKilledLauncher(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("only on Linux")
	}
	launcher := exec.CommandContext(t.Context(), os.Args[0])
	launcher.Env = append(os.Environ(), `LAUNCH_TEST_SCRIPT=echo >&3 || exit; exec 3>&-; sleep 600 & echo $$ $!; wait`)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	launcher.ExtraFiles = []*os.File{log} // descriptor 3 is the user's to pass on, and to close
	out, err := launcher.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, launcher.Start())
	require.NoError(t, log.Close())
	pids := readPids(t, bufio.NewReader(out), 2)
	require.NoError(t, launcher.Process.Kill())
	assert.Error(t, launcher.Wait())
	awaitState(t, pids, "", "Z")
}

func TestWhatCannotStart(t *testing.T) {
	t.Parallel()
	for program, status := range map[string]int{"no-such-program": 127, "./no-such-program": 127, "./launch.go": 126} {
		_, _, err := run(t, Config{Command: []string{program}, Ranks: 2})
		assertFailure(t, err, status, "rank 0 did not start")
	}
	_, _, err := run(t, Config{Ranks: 1})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

func TestAReservedPortTakesAListener(t *testing.T) {
	t.Parallel()
	port, release, err := ReservePort()
	require.NoError(t, err)
	defer release()
	if runtime.GOOS == "linux" {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}}
		_, err = dialer.Dial("tcp", dialer.LocalAddr.String())
		assert.ErrorIs(t, err, syscall.EADDRINUSE)
	}
	l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	require.NoError(t, err)
	assert.NoError(t, l.Close())
}

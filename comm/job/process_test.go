package job

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/launch"
	"github.com/segalloc/segalloc/internal/testenv"
)

const asRank = "as-a-rank"

func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != asRank {
		testenv.Main(m)
	} else if err := beRank(os.Args[2:]); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// commands are what a child process can be asked to do with the whole job. It prints the result.
var commands = map[string]func(*Job) any{
	"majority": func(j *Job) any {
		ranks, err := j.MeetMajority(context.Background(), "key", j.everyone(), time.Second)
		return fmt.Sprint(ranks, err)
	},
	"announce": func(j *Job) any {
		j.Announce(context.Background(), "group", j.everyone(), comm.PeerError{Member: j.Rank()})
		return "announced"
	},
	// It prints whether it had heard a notice by the time that it held a lease.
	"lease": func(j *Job) any {
		var heard atomic.Bool
		j.Follow("group", j.everyone(), func(comm.PeerError) { heard.Store(true) })
		for {
			if ok, err := j.Leased(j.everyone()); ok || err != nil {
				return fmt.Sprint(heard.Load(), err)
			}
			time.Sleep(time.Millisecond)
		}
	},
}

// beRank meets once for each patience in its arguments, and then on its input. It prints who came.
// A word may also be one of the commands.
func beRank(patiences []string) error {
	env, err := FromEnv()
	if err != nil {
		return err
	}
	j, err := Join(context.Background(), env)
	if err != nil {
		return err
	}
	words := bufio.NewScanner(io.MultiReader(strings.NewReader(strings.Join(patiences, " ")+" "), os.Stdin))
	for words.Split(bufio.ScanWords); words.Scan(); {
		if command := commands[words.Text()]; command != nil {
			fmt.Println(command(j))
			continue
		}
		patience, err := time.ParseDuration(words.Text())
		if err != nil {
			return err
		}
		came, err := meet(context.Background(), j, "key", j.everyone(), patience)
		if err != nil {
			return errors.Join(err, j.Close())
		}
		fmt.Println(came)
	}
	return j.Close()
}

type process struct {
	*exec.Cmd
	in  io.Writer
	out *bufio.Reader
}

// startMixed starts a job with the given ranks as child processes, and the others in this one.
func startMixed(t *testing.T, size int, children ...int) (jobs []*Job, processes []process) {
	var here []Env
	for r, env := range places(t, size) {
		if env.ID = "manual"; !slices.Contains(children, r) {
			here = append(here, env)
			continue
		}
		cmd := exec.CommandContext(bounded(t), os.Args[0], asRank)
		cmd.Env = []string{fmt.Sprint("RANK=", r), fmt.Sprint("WORLD_SIZE=", size), "SEGALLOC_MASTER=" + env.Master, "SEGALLOC_SECRET=" + string(env.Secret)}
		processes = append(processes, startProcess(t, cmd))
	}
	return joinAll(t, here), processes
}

func startProcess(t *testing.T, cmd *exec.Cmd) process {
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return process{cmd, in, bufio.NewReader(out)}
}

func (p process) meet(t *testing.T) { p.say(t, forever.String()) }

func (p process) say(t *testing.T, word string) {
	_, err := fmt.Fprintln(p.in, word)
	require.NoError(t, err)
}

func (p process) line(t *testing.T) string {
	line, err := p.out.ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(line)
}

func (p process) stop(t *testing.T) {
	require.NoError(t, p.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(p.Process.Pid, &status, syscall.WUNTRACED, nil)
	require.NoError(t, err)
}

func TestSurvivorsOfKilledProcessesRegroup(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 5, 0, 1, 3)
	ended := follow(jobs[1], 0, 1, 2, 3, 4)
	require.NoError(t, processes[0].Process.Kill())
	assert.Equal(t, deathOf(0), receive(t, ended))

	processes[1].meet(t)
	processes[2].meet(t)
	allGet(t, []int{1, 2, 3, 4}, meetSoon(bounded(t), jobs, forever))
	assert.Equal(t, "[1 2 3 4]", processes[2].line(t))

	waits := meetSoon(bounded(t), jobs, forever)
	require.NoError(t, processes[1].Process.Kill())
	require.NoError(t, processes[2].Process.Kill())
	allGet(t, []int{2, 4}, waits)
}

func TestAStoppedProcessIsNotDead(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 3, 0, 2)
	j, sleeper := jobs[0], processes[0]
	sleeper.stop(t)
	ended := follow(j, 0, 1, 2)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	j.Announce(ctx, "group", []int{0, 1}, comm.PeerError{})
	assert.Error(t, ctx.Err(), "Announce returned early")
	_, err := meet(ctx, j, "other", []int{0, 1}, 0)
	assert.Equal(t, MissingError{Missing: []int{0}}, missing(t, err))

	require.NoError(t, processes[1].Process.Kill())
	assert.Equal(t, deathOf(2), receive(t, ended))
	require.NoError(t, sleeper.Process.Signal(syscall.SIGCONT))
	sleeper.meet(t)
	allGet(t, []int{0, 1}, meetSoon(bounded(t), jobs, forever))
}

func TestSurvivorsMeetWithoutAStoppedLeader(t *testing.T) {
	t.Parallel()
	jobs, processes := startMixed(t, 4, 0)
	processes[0].stop(t)
	// On a very busy machine a round may leave out a slow one too, but then it must say so.
	for ctx := bounded(t); ; {
		var came, late []int
		var groups [][]int
		for i, wait := range meetSoon(ctx, jobs, time.Millisecond) {
			group, err := wait()
			if err != nil {
				require.ErrorIs(t, err, ErrLate)
				late = append(late, i+1)
			} else {
				came, groups = append(came, i+1), append(groups, group)
			}
		}
		for _, group := range groups {
			require.Equal(t, came, group)
		}
		if late == nil {
			return
		}
	}
}

// It wakes to find every other rank gone, which must not look like being the last survivor.
func TestAStoppedLeaderWakesToAnError(t *testing.T) {
	t.Parallel()
	for _, leading := range []bool{false, true} {
		t.Run(fmt.Sprint("leading=", leading), func(t *testing.T) {
			t.Parallel()
			jobs, processes := startMixed(t, 2, 0)
			j, sleeper := jobs[0], processes[0]
			if leading {
				sleeper.meet(t)
				until(t, j, func() bool { return j.meetings[first] != nil })
			}
			sleeper.stop(t)
			allGet(t, []int{1}, meetSoon(bounded(t), jobs, time.Nanosecond))
			j.halt()
			require.NoError(t, sleeper.Process.Signal(syscall.SIGCONT))
			if !leading {
				sleeper.meet(t)
			}
			assert.Contains(t, sleeper.line(t), ErrLate.Error())
		})
	}
}

func TestUnderLaunch(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	command := []string{"sh", "-c", `GORACE=atexit_sleep_ms=0 exec "$0" "$@"`, os.Args[0], asRank, "0s", "1h"}
	err := launch.Run(bounded(t), launch.Config{Command: command, Ranks: 3, Grace: time.Minute, Stdout: &out, Stderr: &out})
	assert.NoError(t, err)
	assert.Equal(t, strings.Repeat("[0 1 2]\n", 6), out.String())
}

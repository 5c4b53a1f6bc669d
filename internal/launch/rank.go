package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// longestPause bounds the time between two looks at whether processes have ended.
const longestPause = 100 * time.Millisecond

// rank is a process that leads a process group, so that its descendants can be signalled too.
type rank struct {
	n       int
	cmd     *exec.Cmd
	relays  [2]*relay
	release func()
}

func (s *supervisor) start(n int, env []string) (*rank, error) {
	r := &rank{n: n, cmd: exec.Command(s.Command[0], s.Command[1:]...)}
	r.cmd.Env = append(slices.Clip(env), "RANK="+strconv.Itoa(n), "LOCAL_RANK="+strconv.Itoa(n))
	r.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var prefix string
	if s.Prefix {
		prefix = fmt.Sprintf("[%d] ", n)
	}
	var err error
	if r.relays[0], err = newRelay(); err == nil {
		r.relays[1], err = newRelay()
	}
	if err == nil {
		r.cmd.Stdout, r.cmd.Stderr = r.relays[0].in, r.relays[1].in
		s.orphans.except(func() (pid int) {
			if r.release, err = startTethered(r.cmd); err != nil {
				return 0
			}
			return r.cmd.Process.Pid
		})
	}
	for i, to := range []io.Writer{s.Stdout, s.Stderr} {
		if r.relays[i] != nil {
			s.writing.Go(func() { r.relays[i].run(s.out, to, prefix) })
		}
	}
	if err == nil {
		return r, nil
	}
	status := 126
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = 127
	}
	return nil, &Error{Status: status, what: fmt.Sprintf("rank %d did not start: %v", n, err)}
}

// await reports a rank's failure, and ends its process group when it exits or the job ends.
func (s *supervisor) await(r *rank) {
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		if err := r.cmd.Wait(); err != nil {
			s.exits <- failureOf(r.n, r.cmd.ProcessState, err)
		}
	}()
	signal := syscall.SIGTERM
	select {
	case <-exited:
	case <-s.ending:
		signal = s.signal
	}
	r.signal(signal)
	r.signal(syscall.SIGCONT) // or a stopped one would not act on it

	grace, cancel := context.WithTimeout(s.killing, s.Grace)
	defer cancel()
	select {
	case <-exited:
	case <-grace.Done():
	}
	for pause := time.Millisecond; r.runs(); pause = min(2*pause, longestPause) {
		if grace.Err() != nil {
			s.say("rank %d did not end on %s, and is killed", r.n, nameOf(signal))
			break
		}
		time.Sleep(pause)
	}
	r.signal(syscall.SIGKILL)
	_ = r.cmd.Process.Kill() // it may have left its group
	<-exited
	r.release()
}

// finish waits for the ranks, and ends their orphans. Only then does it stop relaying output, since an orphan may have written some.
func (s *supervisor) finish(ranks []*rank) {
	s.running.Wait()
	grace, cancel := context.WithTimeout(s.killing, s.Grace)
	defer cancel()
	s.orphans.end(grace)
	for _, r := range ranks {
		for _, relay := range r.relays {
			relay.finish()
		}
	}
	close(s.exits)
}

// signal reports whether the rank's group had a process to send it to.
func (r *rank) signal(s syscall.Signal) bool { return syscall.Kill(-r.cmd.Process.Pid, s) == nil }

func (r *rank) runs() bool { return r.signal(0) && !onlyZombies(r.cmd.Process.Pid) }

func failureOf(n int, state *os.ProcessState, err error) *Error {
	if state == nil {
		return &Error{Status: 1, what: fmt.Sprintf("rank %d: %v", n, err)}
	}
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return &Error{Status: 128 + int(status.Signal()), what: fmt.Sprintf("rank %d was killed by %s", n, nameOf(status.Signal()))}
	}
	return &Error{Status: state.ExitCode(), what: fmt.Sprintf("rank %d exited with status %d", n, state.ExitCode())}
}

func nameOf(s syscall.Signal) string { return cmp.Or(unix.SignalName(s), s.String()) }

// Package launch runs the ranks of a job on this machine.
package launch

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/segalloc/segalloc/alloc"
)

const maxRanks = 1024

// Config says what to run.
type Config struct {
	Command  []string
	Ranks    int
	Tolerate int           // how many ranks may fail without ending the rest
	Grace    time.Duration // between asking a rank to end and killing it
	Prefix   bool          // start each line with its rank
	// EndOrphans also ends, on Linux, the descendants that have left their rank's process group, as a daemon does.
	// The caller must start no other child in a process group of its own while Run runs: it would be ended too.
	EndOrphans bool

	Stdout, Stderr io.Writer
	// Signals are forwarded. The first ends the job, and a second cuts the grace short.
	Signals <-chan os.Signal
}

// Check reports a mistake in c.
func (c Config) Check() error {
	var mistake string
	switch {
	case len(c.Command) == 0:
		mistake = "no program to run"
	case c.Ranks < 1 || c.Ranks > maxRanks:
		mistake = fmt.Sprintf("the number of ranks must be from 1 to %d", maxRanks)
	case c.Tolerate < 0 || c.Tolerate >= c.Ranks:
		mistake = fmt.Sprintf("of %d ranks, from 0 to %d failures can be tolerated", c.Ranks, c.Ranks-1)
	case c.Grace < 0:
		mistake = "the grace is negative"
	default:
		return nil
	}
	return fmt.Errorf("%w: %s", alloc.ErrInvalid, mistake)
}

// Error is why a job failed, with the exit status that a shell would give for it.
type Error struct {
	Status int
	what   string
}

func (e *Error) Error() string { return e.what }

// Run starts the ranks, and returns when they and their process groups have ended.
func Run(ctx context.Context, c Config) error {
	if err := c.Check(); err != nil {
		return err
	}
	// PyTorch's store takes MASTER_PORT, so a program that uses both needs two.
	var ports [2]int
	for i := range ports {
		port, release, err := ReservePort()
		if err != nil {
			return err
		}
		defer release()
		ports[i] = port
	}
	env := environment(os.Environ(), c.Ranks, ports[0], ports[1])

	runtime.LockOSThread() // a child is killed when the thread that started it ends
	defer runtime.UnlockOSThread()
	s := newSupervisor(c)
	defer s.killNow()
	if c.EndOrphans {
		adopted, stop := adoptOrphans()
		defer stop()
		s.orphans = adopted
	}
	var ranks []*rank
	for n := range c.Ranks {
		r, err := s.start(n, env)
		if err != nil {
			s.end(err, syscall.SIGTERM)
			break
		}
		ranks = append(ranks, r)
		s.running.Go(func() { s.await(r) })
	}
	go s.finish(ranks)
	s.supervise(ctx)
	lost := s.flush(ctx)
	if errors.Is(s.cause, lost) {
		return lost
	}
	return errors.Join(s.cause, lost)
}

// environment is what all ranks share. It drops what would tie them to an outer job.
func environment(inherited []string, ranks, masterPort, ownPort int) []string {
	env := slices.DeleteFunc(inherited, func(v string) bool {
		return strings.HasPrefix(v, "TORCHELASTIC_") || strings.HasPrefix(v, "SEGALLOC_MASTER=")
	})
	// Python buffers what it prints to a pipe, and loses that when a signal ends it. The user's own value comes later, and wins.
	env = slices.Insert(env, 0, "PYTHONUNBUFFERED=1")
	return append(env,
		"WORLD_SIZE="+strconv.Itoa(ranks), "LOCAL_WORLD_SIZE="+strconv.Itoa(ranks),
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+strconv.Itoa(masterPort),
		"SEGALLOC_LAUNCH_ID="+rand.Text(), "SEGALLOC_LAUNCH_PORT="+strconv.Itoa(ownPort), "SEGALLOC_SECRET="+rand.Text(),
	)
}

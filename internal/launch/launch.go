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
	"sync"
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
	s := &supervisor{Config: c, out: &console{}, exits: make(chan *Error, c.Ranks), ending: make(chan struct{})}
	s.hurry, s.killNow = context.WithCancel(context.Background())
	defer s.killNow()
	var ranks sync.WaitGroup
	for n := range c.Ranks {
		r, err := s.start(n, env)
		if err != nil {
			s.end(err, syscall.SIGTERM)
			break
		}
		ranks.Go(func() { s.tend(r) })
	}
	go func() {
		ranks.Wait()
		close(s.exits)
	}()
	s.supervise(ctx)
	return errors.Join(s.cause, s.out.err)
}

// environment is what all ranks share. It drops what would tie them to an outer job.
func environment(inherited []string, ranks, masterPort, ownPort int) []string {
	env := slices.DeleteFunc(inherited, func(v string) bool {
		return strings.HasPrefix(v, "TORCHELASTIC_") || strings.HasPrefix(v, "SEGALLOC_MASTER=")
	})
	return append(env,
		"WORLD_SIZE="+strconv.Itoa(ranks), "LOCAL_WORLD_SIZE="+strconv.Itoa(ranks),
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+strconv.Itoa(masterPort),
		"SEGALLOC_LAUNCH_ID="+rand.Text(), "SEGALLOC_LAUNCH_PORT="+strconv.Itoa(ownPort), "SEGALLOC_SECRET="+rand.Text(),
	)
}

type supervisor struct {
	Config
	out   *console
	exits chan *Error // of the ranks that fail; closed when all have ended

	ending  chan struct{} // closed once cause and signal are set
	cause   error
	signal  syscall.Signal
	hurry   context.Context
	killNow context.CancelFunc
}

// end has every rank signalled, unless that has been done.
func (s *supervisor) end(cause error, signal syscall.Signal) {
	if s.cause == nil {
		s.cause, s.signal = cause, signal
		close(s.ending)
	}
}

func (s *supervisor) supervise(ctx context.Context) {
	done, failures := ctx.Done(), 0
	for {
		select {
		case failure, more := <-s.exits:
			if !more {
				return
			}
			if failures++; failures > s.Tolerate {
				s.end(failure, syscall.SIGTERM)
			} else if s.cause == nil {
				s.say("%v; the others go on", failure)
			}
		case received := <-s.Signals:
			if s.cause != nil {
				s.killNow()
			}
			signal, _ := received.(syscall.Signal)
			s.end(&Error{Status: 128 + int(signal), what: "ended by " + nameOf(signal)}, signal)
		case <-done:
			done = nil
			s.end(ctx.Err(), syscall.SIGTERM)
		}
	}
}

func (s *supervisor) say(format string, args ...any) {
	s.out.write(s.Stderr, fmt.Appendf(nil, "segalloc: "+format+"\n", args...))
}

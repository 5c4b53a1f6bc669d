package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"
)

// repeatWindow is how soon after the first signal another is the same request: timeout(1) sends two.
const repeatWindow = 100 * time.Millisecond

// supervisor decides when a job ends. It never waits for output while a rank runs.
type supervisor struct {
	Config
	out     *console
	orphans *orphans // nil unless Config.EndOrphans is set
	running sync.WaitGroup
	writing sync.WaitGroup
	exits   chan *Error // of the ranks that fail; closed when all have ended

	ending    chan struct{} // closed once cause and signal are set
	cause     error
	signal    syscall.Signal
	signalled time.Time // when the first signal came
	killing   context.Context
	killNow   context.CancelFunc
}

func newSupervisor(c Config) *supervisor {
	s := &supervisor{Config: c, out: newConsole(), exits: make(chan *Error, c.Ranks), ending: make(chan struct{})}
	s.killing, s.killNow = context.WithCancel(context.Background())
	return s
}

// end has every rank signalled, unless that has been done.
func (s *supervisor) end(cause error, signal syscall.Signal) {
	if s.cause == nil {
		s.cause, s.signal = cause, signal
		close(s.ending)
	}
}

func (s *supervisor) onSignal(received os.Signal, now time.Time) {
	if s.signalled.IsZero() {
		s.signalled = now
	} else if now.Sub(s.signalled) > repeatWindow {
		s.killNow()
	}
	signal, _ := received.(syscall.Signal)
	s.end(&Error{Status: 128 + int(signal), what: "ended by " + nameOf(signal)}, signal)
}

func (s *supervisor) supervise(ctx context.Context) {
	done, lost, failures := ctx.Done(), s.out.lost.Done(), 0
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
			s.onSignal(received, time.Now())
		case <-lost:
			lost = nil
			if closed, ok := errors.AsType[*Error](context.Cause(s.out.lost)); ok {
				s.end(closed, syscall.SIGTERM)
			}
		case <-done:
			done = nil
			s.end(ctx.Err(), syscall.SIGTERM)
		}
	}
}

// flush waits for the output's reader. Once the launcher has been told to end, it waits only
// while the reader keeps reading, and until a second signal comes.
func (s *supervisor) flush(ctx context.Context) error {
	written := make(chan struct{})
	go func() {
		s.writing.Wait()
		close(written)
	}()
	if s.signalled.IsZero() {
		select {
		case <-written:
		case received := <-s.Signals:
			s.onSignal(received, time.Now())
		case <-ctx.Done():
		}
	}
	for s.killing.Err() == nil && s.out.drains(written) {
		select {
		case received := <-s.Signals:
			s.onSignal(received, time.Now())
		default:
		}
	}
	select {
	case <-written:
	case <-time.After(linger):
		s.out.lose(errors.New("output was lost: it was not being read"))
	}
	return context.Cause(s.out.lost)
}

func (s *supervisor) say(format string, args ...any) {
	line := fmt.Appendf(nil, "segalloc: "+format+"\n", args...)
	s.writing.Go(func() { s.out.write(s.Stderr, line) })
}

package cli

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/segalloc/segalloc/internal/textfmt"
)

const (
	progressDelay = 300 * time.Millisecond // quicker work shows nothing
	progressTick  = 100 * time.Millisecond
	eraseLine     = "\r\x1b[K"
)

// columns returns the width of the terminal that stream is, if it is one.
func columns(stream any) (n int, ok bool) {
	f, ok := stream.(*os.File)
	if !ok {
		return 0, false
	}
	width, _, err := term.GetSize(int(f.Fd()))
	return cmp.Or(width, 80), err == nil // A terminal that nobody has given a size says 0.
}

func isTerminal(w io.Writer) bool {
	_, ok := columns(w)
	return ok
}

// progress is a line on standard error that says how far some work has come. Any goroutine may use it.
type progress struct {
	done, total atomic.Int64
	what        atomic.Pointer[string] // in place of what it began with
	shown       bool
	// stop erases the line. It must be called before anything else is printed, and may be called again.
	stop func()
}

// newProgress begins some work, such as "reading x.pickle". It shows nothing unless standard error is a terminal.
func newProgress(cmd *cobra.Command, what string) *progress {
	width, ok := columns(cmd.ErrOrStderr())
	if !ok || os.Getenv("TERM") == "dumb" {
		return &progress{stop: func() {}}
	}
	return showProgress(cmd.ErrOrStderr(), width, what)
}

func showProgress(out io.Writer, width int, what string) *progress {
	p, quit, began := &progress{shown: true}, make(chan struct{}), time.Now()
	var drawing sync.WaitGroup
	drawing.Go(func() {
		erase := ""
		for wait := progressDelay; ; wait, erase = progressTick, eraseLine {
			select {
			case <-time.After(wait):
				_, _ = io.WriteString(out, eraseLine+p.line(what, time.Since(began), width))
			case <-quit:
				_, _ = io.WriteString(out, erase)
				return
			}
		}
	})
	p.stop = sync.OnceFunc(func() {
		close(quit)
		drawing.Wait()
	})
	return p
}

// update says how much is done. With a total of 0, the line shows only the time taken.
func (p *progress) update(done, total int64) {
	p.done.Store(done)
	p.total.Store(total)
}

// describe changes what the line calls the work.
func (p *progress) describe(what string) { p.what.Store(&what) }

// line is narrower than the terminal, since one that wraps cannot be erased.
func (p *progress) line(what string, taken time.Duration, width int) string {
	if now := p.what.Load(); now != nil {
		what = *now
	}
	state := fmt.Sprintf(" %.1fs", taken.Seconds())
	if total := p.total.Load(); total > 0 {
		state = fmt.Sprintf(" %3d%%", int(100*min(float64(p.done.Load())/float64(total), 1))) + state
	}
	return textfmt.Shorten(textfmt.Printable(what), width-len(state)-1) + state
}

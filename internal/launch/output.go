package launch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	maxLine = 1 << 20 // a longer one is broken
	// A process that left its group may hold a pipe open. Once the job has ended, reads
	// of the pipe get this much time in all, and as many bytes as it can have held.
	linger  = time.Second
	maxPipe = 1 << 20
)

// console lets one line through at a time, since standard output and error may be one file.
type console struct {
	mu   sync.Mutex
	lost context.Context // its cause is the first failure: an *Error if a pipe was closed
	lose context.CancelCauseFunc
	// lines counts those that have been written.
	lines atomic.Int64
}

func newConsole() *console {
	c := &console{}
	c.lost, c.lose = context.WithCancelCause(context.Background())
	return c
}

func (c *console) write(to io.Writer, line []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.lines.Add(1)
	if _, err := to.Write(line); errors.Is(err, syscall.EPIPE) {
		c.lose(&Error{Status: 128 + int(syscall.SIGPIPE), what: "output was lost: " + err.Error()})
	} else if err != nil {
		c.lose(fmt.Errorf("output was lost: %w", err))
	}
}

// drains waits for a moment, and reports whether the reader has taken a line meanwhile. It returns false as soon as all is written.
func (c *console) drains(written <-chan struct{}) bool {
	before := c.lines.Load()
	select {
	case <-written:
		return false
	case <-time.After(linger):
		return c.lines.Load() > before
	}
}

// relay copies whole lines from a pipe.
type relay struct {
	in, out   *os.File
	finishing atomic.Bool
	extra     int // bytes read since then
	waited    time.Duration
}

func newRelay() (*relay, error) {
	out, in, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	return &relay{in: in, out: out}, nil
}

// run takes over once the rank has its own copy of the pipe.
func (r *relay) run(c *console, to io.Writer, prefix string) {
	_ = r.in.Close()
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, 2*maxLine)
	lines.Split(splitLines)
	for line := []byte(prefix); lines.Scan(); {
		line = append(append(line[:len(prefix)], lines.Bytes()...), '\n')
		c.write(to, line)
	}
	_ = r.out.Close()
}

// splitLines keeps carriage returns, and has no line too long.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	if i := bytes.IndexByte(data, '\n'); i >= 0 && i <= maxLine {
		return i + 1, data[:i], nil
	}
	if n := min(len(data), maxLine); len(data) > maxLine || atEOF && n > 0 {
		return n, data[:n], nil
	}
	return 0, nil, nil
}

func (r *relay) Read(p []byte) (int, error) {
	if !r.finishing.Load() {
		return r.out.Read(p)
	}
	if r.extra >= maxPipe {
		return 0, io.EOF
	}
	start := time.Now()
	_ = r.out.SetReadDeadline(start.Add(linger - r.waited))
	n, err := r.out.Read(p)
	r.extra, r.waited = r.extra+n, r.waited+time.Since(start)
	return n, err
}

// finish has run return after what is left in the pipe.
func (r *relay) finish() {
	r.finishing.Store(true)
	_ = r.out.SetReadDeadline(time.Now().Add(linger))
}

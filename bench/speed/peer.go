package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/device"
)

// The allocators, as benchmarks name them. The last four are also the peer program's argument.
const (
	lean       = "segalloc"
	torchLike  = "segalloc-torch"
	pytorch    = "pytorch"
	expandable = "pytorch-expandable"
	driverPool = "cuMemAllocAsync"
	driverRaw  = "cuMemAlloc"
)

// mostTimeouts is how often a peer may hang before it is left out.
const mostTimeouts = 2

// errLeftOut means that a peer is not tried any more. The reason has been reported.
var errLeftOut = errors.New("left out")

// peer is an allocator in the program of bench/torch, whose main.cpp describes the requests.
// Its process lasts from case to case. After a failure, the next case starts another.
type peer struct {
	program, name string
	timeout       time.Duration // One request may take this long.
	stderr        io.Writer

	cmd      *exec.Cmd // nil unless it is running
	kill     context.CancelFunc
	requests io.Writer
	answers  *json.Decoder
	timeouts int
	leftOut  bool
}

type answer struct {
	reading
	Statistics map[string]int64  `json:"statistics"`
	Versions   map[string]string `json:"versions"`
}

func (p *peer) open() (contender, error) {
	if p.leftOut {
		return nil, errLeftOut
	}
	if p.cmd != nil {
		return p, nil
	}
	err := p.start()
	if err == nil {
		err = p.close()
	}
	p.leftOut = err != nil
	return p, err
}

func (p *peer) start() error {
	ctx, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, p.program, p.name)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
	if p.name == expandable {
		cmd.Env = append(cmd.Env, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
	}
	cmd.Stderr, cmd.WaitDelay = p.stderr, time.Second
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		kill()
		return err
	}
	p.cmd, p.kill, p.requests, p.answers = cmd, kill, in, json.NewDecoder(out)
	return nil
}

// stop ends the process, and with it any request.
func (p *peer) stop() {
	if p.cmd != nil {
		p.kill()
		_ = p.cmd.Wait() // The peer was killed, or has printed why it exited.
		p.cmd = nil
	}
}

func (p *peer) ask(request string) (answer, error) {
	if p.cmd == nil {
		return answer{}, errors.New("the peer is not running")
	}
	var a answer
	done := make(chan error, 1)
	go func() {
		_, err := io.WriteString(p.requests, request+"\n")
		if err == nil {
			err = p.answers.Decode(&a)
		}
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			p.stop()
			return answer{}, fmt.Errorf("no answer from %s: %w", p.program, err)
		}
		return a, nil
	case <-time.After(p.timeout):
		p.stop()
		<-done
		p.timeouts++
		p.leftOut = p.timeouts >= mostTimeouts
		return answer{}, fmt.Errorf("no answer from %s within %v", p.program, p.timeout)
	}
}

func (p *peer) measure(request string) (reading, error) {
	a, err := p.ask(request)
	if err == nil && a.Ops <= 0 {
		err = fmt.Errorf("%s measured nothing", p.program)
	}
	return a.reading, err
}

func (p *peer) load(w *replay.Workload) error {
	request := fmt.Appendln(nil, "load", w.Streams, w.Slots, len(w.Ops))
	for _, op := range w.Ops {
		request = fmt.Appendln(request, op.Kind, op.Stream, op.Slot, int64(op.Size))
	}
	_, err := p.ask(string(request))
	return err
}

func (p *peer) passes(n int) (reading, error) { return p.measure(fmt.Sprint("passes ", n)) }

func (p *peer) latencies() (reading, error) { return p.measure("latencies") }

func (p *peer) statistics() (map[string]int64, error) {
	a, err := p.ask("statistics")
	return a.Statistics, err
}

func (p *peer) pairs(job pairJob, n int) (reading, error) {
	bit := map[bool]int{true: 1}
	return p.measure(fmt.Sprintf("pairs %d %d %d %d %d %d", n, job.goroutines, job.streams, int64(job.size), bit[job.cross], bit[job.two]))
}

func (p *peer) firstBlock(size device.Size) (reading, error) {
	return p.measure(fmt.Sprint("first ", int64(size)))
}

func (p *peer) close() error {
	if p.cmd == nil {
		return nil
	}
	_, err := p.ask("reset")
	return err
}

package stress

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress/internal/monitor"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/hooks"
)

// What the zero fields of a [Config] stand for.
const (
	DefaultDuration   = 10 * time.Second
	DefaultGoroutines = 8
	DefaultTimeout    = time.Minute
)

const (
	shortestRound, longestRound = 50 * time.Millisecond, 10 * time.Second
	maxGoroutines               = 1024
)

// Config describes a run. Only Devices must be set.
type Config struct {
	// Devices has one open device for each rank. For ranks that share a GPU, open it once
	// for each. Each needs 96 MiB free, and a GPU 256 MiB more.
	// A run leaves them open; after a hang or a leak, they are still in use.
	Devices []device.Device
	// Duration is the least that the run takes. It goes on until every activity has succeeded.
	Duration time.Duration
	// Goroutines is the number of workers, which are dealt out to the devices. The most is 1,024.
	Goroutines int
	// Seed decides what each goroutine chooses to do, but not how they interleave.
	Seed uint64
	// Faults makes some calls to the devices, the communicators and the targets fail or stall.
	Faults bool
	// Timeout is how long one step may take before it counts as a hang, and how long
	// a run that is past its duration waits for the next activity to have its first success.
	Timeout time.Duration

	// NewGroup makes a group with a rank on each of the hooks, through [comm.Attach], and passes
	// the options on. The default is [local.New]; NCCL's is the CreateAll of its Library.
	//
	// It returns one Comm for each of the hooks, in their order.
	//
	// An allocator's Device is the monitor's wrapper, so give your engine the real device yourself.
	// An engine's Launch does get the device's own stream.
	// Groups take all pools, and ranks place blocks differently, so NVLS must be off.
	NewGroup func(context.Context, []*hooks.Hooks, ...comm.Option) (comm.Ranks, error)
	// NewTarget makes something that registers memory of Devices[rank], such as an RDMA card. Several
	// are attached at once. One that is an [io.Closer] is closed afterwards. The default registers nothing.
	NewTarget func(rank int) (hooks.Target, error)

	// Progress, if not nil, is called ten times a second with the report so far, on Run's goroutine.
	Progress func(*Report)
}

func (c *Config) check() error {
	switch {
	case len(c.Devices) == 0 || slices.ContainsFunc(c.Devices, isNil):
		return fmt.Errorf("%w: no devices, or a nil one", alloc.ErrInvalid)
	case c.Duration < 0 || c.Timeout < 0:
		return fmt.Errorf("%w: a duration of %v, and a timeout of %v", alloc.ErrInvalid, c.Duration, c.Timeout)
	case c.Goroutines < 0 || c.Goroutines > maxGoroutines:
		return fmt.Errorf("%w: %d goroutines; the most is %d", alloc.ErrInvalid, c.Goroutines, maxGoroutines)
	}
	c.Duration, c.Timeout = cmp.Or(c.Duration, DefaultDuration), cmp.Or(c.Timeout, DefaultTimeout)
	c.Goroutines = cmp.Or(c.Goroutines, DefaultGoroutines)
	if c.NewGroup == nil {
		c.NewGroup = local.New
	}
	if c.NewTarget == nil {
		c.NewTarget = func(int) (hooks.Target, error) { return idleTarget{}, nil }
	}
	return nil
}

func isNil(dev device.Device) bool {
	v := reflect.ValueOf(dev)
	return dev == nil || v.Kind() == reflect.Pointer && v.IsNil()
}

// run is one call of Run.
type run struct {
	Config
	*tally
	monitor  *monitor.Monitor
	actorSet actorSet
	began    time.Time
	halted   context.Context // ends at the first finding, or with the caller's
	limit    device.Size     // of each allocator
	dumps    string          // where aborted groups write
	shared   bool            // some ranks have the same GPU
}

// Run runs the harness until its time is up, it has found a fault, or ctx ends. It then
// winds down and counts the leaks. After a hang it returns at once, and leaves goroutines behind.
//
// If a finding names a communicator's dump, the temporary directory that holds it is kept.
//
// The error is for a run that could not start. What a run finds is in the report: see [Report.Err].
func Run(ctx context.Context, c Config) (*Report, error) {
	if err := c.check(); err != nil {
		return nil, fmt.Errorf("stress: %w", err)
	}
	halted, halt := context.WithCancel(ctx)
	defer halt()
	r := &run{Config: c, tally: &tally{halt: halt}, halted: halted}
	r.monitor = monitor.New(monitor.NewFaults(c.Seed, r.countFault), r.found)
	r.monitor.OnPage = r.countPage
	if err := r.findCapabilities(); err != nil {
		return nil, fmt.Errorf("stress: %w", err)
	}
	var err error
	if r.dumps, err = os.MkdirTemp("", "segalloc-stress"); err != nil {
		return nil, fmt.Errorf("stress: %w", err)
	}

	r.began = time.Now()
	r.supervise(r.start("the run", 0, r.rounds))
	report := r.report()
	report.Interrupted = ctx.Err() != nil
	if !slices.ContainsFunc(report.Findings, func(f Finding) bool { return strings.Contains(f.Message, r.dumps) }) {
		_ = os.RemoveAll(r.dumps) // the report matters more
	}
	return report, nil
}

// rounds runs at least three rounds, unless the run is halted, so that each device meets each policy.
func (r *run) rounds(a *actor) {
	length := min(max(r.Duration/time.Duration(len(policies)), shortestRound), longestRound)
	var waitingFor int
	var since time.Time
	for n := 0; r.halted.Err() == nil; n++ {
		if n >= len(policies) && time.Since(r.began) >= r.Duration {
			switch missing := r.missing(); {
			case len(missing) == 0:
				return
			case len(missing) != waitingFor:
				waitingFor, since = len(missing), time.Now()
			case time.Since(since) >= r.Timeout:
				r.violation("these never succeeded, so they are untested: %s", r.explain(missing))
				return
			}
		}
		r.runRound(a, n, length)
	}
}

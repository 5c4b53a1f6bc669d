// Package group gets the examples a group: of a launcher's processes, or of ranks in this one.
package group

import (
	"context"
	"errors"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/job"
	"github.com/segalloc/segalloc/device/cuda"
)

// Rank is what each rank runs. It ends its group, with [End].
type Rank func(context.Context, *comm.Comm) error

// Plan says where the ranks run.
type Plan struct {
	Description string
	Size        int
	Processes   bool // each rank has its own
	NCCL        bool // the ranks are on GPUs
	// Run makes the group, runs this process's ranks, and closes their memory.
	Run func(context.Context, Rank, ...comm.Option) error
}

// Choose plans this process's rank of a launcher's job. With no launcher it
// plans n ranks: on GPUs, as far as they go, if there are several, or else in host memory.
func Choose(n int) (Plan, error) {
	env, err := job.FromEnv()
	if err == nil {
		return launched(env)
	}
	if !errors.Is(err, job.ErrNoLauncher) {
		return Plan{}, err
	}
	if n < 1 {
		return Plan{}, errors.New("there must be at least one rank")
	}
	if driver, err := cuda.Load(); err == nil && driver.Count() > 1 {
		return onGPUs(min(n, driver.Count()))
	}
	return OnHost(n), nil
}

// End closes a group. After an error it aborts it instead, which does not wait for the peers.
func End(ctx context.Context, c *comm.Comm, err error) error {
	if err != nil {
		return errors.Join(err, c.Abort(context.WithoutCancel(ctx)))
	}
	return c.Close(ctx)
}

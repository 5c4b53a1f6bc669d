package cli

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/stress"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// logEvery is how often a run says how far it has come, where standard error is not a terminal.
const logEvery = 10 * time.Second

type stressFlags struct {
	stress.Config
	backend segalloc.Backend
	nccl    string
	json    bool
}

type stressReport struct {
	Backend      string `json:"backend"`
	Communicator string `json:"communicator"`
	Ranks        int    `json:"ranks"`
	Goroutines   int    `json:"goroutines"`
	Faults       bool   `json:"faults"`
	*stress.Report
	Notes []string `json:"notes,omitempty"`

	deviceName string
}

func (r *stressReport) String() string {
	faults := "no faults injected"
	if r.Faults {
		faults = "faults injected"
	}
	text := fmt.Sprintf("back end      %s (%s)\ncommunicator  %s, %s\nload          %s, %s\n",
		r.Backend, r.deviceName, r.Communicator, textfmt.Count(r.Ranks, "rank"), textfmt.Count(r.Goroutines, "goroutine"), faults)
	for _, note := range r.Notes {
		text += fmt.Sprintf("Note: %s.\n", note)
	}
	return text + "\n" + r.Report.String()
}

func stressCommand() *cobra.Command {
	f := stressFlags{backend: segalloc.Auto}
	cmd := &cobra.Command{
		Use:  "stress",
		Args: cobra.NoArgs,
		RunE: f.run,
	}
	choiceFlag(cmd, &f.backend, "backend", "%s; the default, auto, is cuda if there is a GPU, and host if not", backends...)
	flags := cmd.Flags()
	flags.DurationVar(&f.Duration, "duration", stress.DefaultDuration, "the least time to run, such as 30s or 10m")
	flags.IntVar(&f.Goroutines, "goroutines", stress.DefaultGoroutines, "goroutines that allocate and free, over all ranks; at most 1,024")
	flags.Uint64Var(&f.Seed, "seed", 0, "decides what each goroutine does, but not how they interleave (default: a random one)")
	flags.BoolVar(&f.Faults, "faults", false, "make some driver and registration calls fail or stall")
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.StringVar(&f.nccl, "nccl", "", ncclUsage)
	completeFlag(cmd, "nccl", files())
	return cmd
}

func (f *stressFlags) run(cmd *cobra.Command, _ []string) error {
	switch {
	case f.Duration <= 0:
		return usageError{fmt.Errorf("--duration %v: it must be positive", f.Duration)}
	case f.Goroutines < 1:
		return usageError{fmt.Errorf("--goroutines %d: it must be at least 1", f.Goroutines)}
	case !cmd.Flags().Changed("seed"):
		f.Seed = uint64(rand.Uint32()) // short to type, and exact in any reader of JSON
	}
	if f.json {
		cmd.PrintErrln("seed", f.Seed)
	} else if _, err := fmt.Fprintf(cmd.OutOrStdout(), "seed          %d\n", f.Seed); err != nil {
		return err
	}
	ctx, release := interruptible(cmd.Context())
	defer release()
	rig, err := openRig(f.backend, f.nccl)
	if err != nil {
		return err
	}
	stop := f.showProgress(cmd)
	f.Devices, f.NewGroup = rig.devices, rig.newGroup
	result, err := stress.Run(ctx, f.Config)
	if stop(); errors.Is(err, alloc.ErrInvalid) {
		err = usageError{err}
	}
	if err != nil {
		return errors.Join(err, rig.close())
	}
	info := rig.devices[0].Info()
	if err := emit(cmd, &stressReport{
		Backend: info.Backend, Communicator: rig.communicator, Ranks: len(rig.devices), Goroutines: f.Goroutines,
		Faults: f.Faults, Report: result, Notes: rig.notes, deviceName: info.Name,
	}, f.json); err != nil {
		return err
	}
	if err := result.Err(); err != nil {
		return err // work may still be running, so the devices stay open
	}
	if err = rig.close(); err == nil && result.Interrupted {
		err = exitStatus(exitInterrupted)
	}
	return err
}

// showProgress has the run keep a line up to date on a terminal, and add one now and then to anything else.
func (f *stressFlags) showProgress(cmd *cobra.Command) (stop func()) {
	line, next := newProgress(cmd, "stress"), logEvery
	f.Progress = func(r *stress.Report) {
		done := textfmt.Count(int(r.Ops), "operation")
		line.describe("stress: " + done)
		line.update(int64(r.Elapsed), int64(f.Duration))
		if !line.shown && r.Elapsed >= next {
			cmd.PrintErrf("%v of %v: %s\n", r.Elapsed.Truncate(time.Second), f.Duration, done)
			next = r.Elapsed.Truncate(logEvery) + logEvery
		}
	}
	return line.stop
}

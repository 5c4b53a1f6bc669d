package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/topology"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/settings"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

var backends = []segalloc.Backend{segalloc.Auto, segalloc.CUDA, segalloc.Host, segalloc.Sim}

type replayFlags struct {
	backend, policy, limit, conf, nccl, out string
	passes, comms, device, traceDevice      int
	json                                    bool
}

func replayCommand() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:               "replay [FILE]",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeArgs(files(inputEndings...)),
		RunE:              f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.backend, "backend", string(segalloc.Auto), "auto, cuda, host or sim; auto is cuda if there is a GPU, and host if not")
	flags.StringVar(&f.policy, "policy", alloc.Lean.String(), "lean, tight, or torch for PyTorch's placement")
	flags.StringVar(&f.conf, "conf", "", "settings in PyTorch's grammar, applied after $"+alloc.ConfVariable+" and before --policy and --limit")
	flags.StringVar(&f.limit, "limit", "", "the most memory to reserve: bytes, or a `size` such as 8GiB (default: no limit)")
	flags.IntVar(&f.passes, "passes", 1, "times to run the workload; the cache stays warm")
	flags.IntVar(&f.comms, "comms", 0, "communicators of one rank to attach: NCCL's on cuda, local ones otherwise (default 0)")
	flags.StringVarP(&f.out, "out", "o", "", "write a snapshot to this `file`: a pickle, or as its .json or .gz says; with -, to standard output, and the report to standard error")
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.IntVar(&f.device, "device", 0, "the GPU to run on (default 0)")
	flags.IntVar(&f.traceDevice, "trace-device", replay.BusiestDevice, "the recorded device to replay; -1 is the one that failed, or else the one with the most events")
	flags.StringVar(&f.nccl, "nccl", "", ncclUsage)
	completeFlag(cmd, "backend", oneOf(backends...))
	completeFlag(cmd, "policy", oneOf(policies...))
	completeFlag(cmd, "conf", completeConf)
	completeFlag(cmd, "out", files(snapshotEndings...))
	completeFlag(cmd, "nccl", files())
	return cmd
}

// options checks the flags, before any file is read.
func (f *replayFlags) options(cmd *cobra.Command) ([]alloc.Option, error) {
	switch {
	case !slices.Contains(backends, segalloc.Backend(f.backend)):
		return nil, fmt.Errorf("--backend %q: choose auto, cuda, host or sim", f.backend)
	case f.passes < 1:
		return nil, fmt.Errorf("--passes %d: it must be at least 1", f.passes)
	case f.comms < 0:
		return nil, fmt.Errorf("--comms %d: it must not be negative", f.comms)
	case f.device < 0 || f.traceDevice < replay.BusiestDevice:
		return nil, errors.New("--device and --trace-device count from 0")
	}
	options := []alloc.Option{alloc.WithProcesses(topology.Processes)}
	if err := settings.Check(os.Getenv(alloc.ConfVariable)); err != nil {
		return nil, fmt.Errorf("%s: %w", alloc.ConfVariable, err)
	}
	if cmd.Flags().Changed("conf") {
		if err := settings.Check(f.conf); err != nil {
			return nil, fmt.Errorf("--conf: %w", err)
		}
		options = append(options, alloc.WithConf(f.conf))
	}
	if cmd.Flags().Changed("policy") {
		policy, err := alloc.ParsePolicy(f.policy)
		if err != nil {
			return nil, fmt.Errorf("--policy: %w", err)
		}
		options = append(options, alloc.WithPolicy(policy))
	}
	if cmd.Flags().Changed("limit") {
		limit, err := device.ParseSize(f.limit)
		if err != nil {
			return nil, fmt.Errorf("--limit: %w", err)
		}
		if limit == 0 {
			return nil, fmt.Errorf("--limit %s: nothing fits in that; leave the flag out for no limit", f.limit)
		}
		options = append(options, alloc.WithLimit(limit))
	}
	if f.out != "" {
		options = append(options, alloc.WithHistory(math.MaxInt))
	}
	return options, nil
}

// recordedWork is a workload, and what the allocator that recorded it reserves when it is replayed.
type recordedWork struct {
	*replay.Workload
	name     string
	baseline device.Size
}

func (f *replayFlags) load(cmd *cobra.Command, args []string) (recordedWork, error) {
	switch {
	case len(args) == 0 && f.traceDevice > 0:
		return recordedWork{}, usageError{errors.New("--trace-device: the bundled recording has only device 0")}
	case len(args) == 0:
		w, err := replay.Bundled()
		if err != nil {
			return recordedWork{}, err
		}
		// The tests of package replay show that PyTorch's placement reproduces this recording to the byte.
		return recordedWork{w, replay.BundledName, w.RecordedPeak}, nil
	}
	return analyse(cmd, args[0], func(snap *snapshot.Snapshot, ordinal int) (recordedWork, error) {
		w, baseline, err := replay.FromSnapshotWithBaseline(cmd.Context(), snap, ordinal)
		return recordedWork{w, args[0], baseline}, err
	}, f.traceDevice)
}

func (f *replayFlags) run(cmd *cobra.Command, args []string) error {
	options, err := f.options(cmd)
	if err != nil {
		return usageError{err}
	}
	format, err := f.checkOut(cmd, args)
	if err != nil {
		return err
	}
	w, err := f.load(cmd, args)
	if err != nil {
		return err
	}
	m, err := segalloc.Open(segalloc.Backend(f.backend), f.device, options...)
	if err != nil {
		return err
	}
	r := newReplayReport(w, m)
	snap, err := f.play(cmd, w.Workload, m, r)
	if err = errors.Join(err, m.Close()); err != nil {
		err = fmt.Errorf("replaying %s: %w", inputName(w.name), err)
	}
	if snap != nil {
		w.Attribute(snap)
		if _, saveErr := saveSnapshot(cmd, f.out, snap, format); saveErr != nil {
			return errors.Join(err, saveErr)
		}
		if r.Out = f.out; err != nil && f.out != standard {
			err = fmt.Errorf("%w; the snapshot is in %s", err, textfmt.Printable(f.out))
		}
	}
	if err != nil {
		return err
	}
	stats := m.Hooks.Stats()
	r.comms, r.Registrations, r.Deregistrations = f.comms, stats.Registrations, stats.Deregistrations
	return emitBeside(cmd, f.out, r, f.json)
}

func (f *replayFlags) checkOut(cmd *cobra.Command, args []string) (format snapfile.Format, err error) {
	switch {
	case !cmd.Flags().Changed("out"):
	case len(args) > 0 && args[0] != standard && f.out != standard && sameFile(args[0], f.out):
		err = usageError{errors.New("--out would replace the recording: name another file")}
	default:
		f.out, format, err = snapshotOut(cmd, f.out)
	}
	return format, err
}

// play adds the passes to r, and returns the snapshot for --out if it gets as far as that.
// It leaves its streams and communicators for m.Close.
func (f *replayFlags) play(cmd *cobra.Command, w *replay.Workload, m *segalloc.Memory, r *replayReport) (snap *snapshot.Snapshot, err error) {
	if err := f.attach(cmd.Context(), m); err != nil {
		return nil, fmt.Errorf("--comms: %w", err)
	}
	player, err := replay.NewPlayer(w, m.Allocator)
	if err != nil {
		return nil, err
	}
	progress := newProgress(cmd, "replaying "+inputName(r.File))
	defer progress.stop()
	runtime.GC() // of what reading the file left, so that it is not timed
	ops := int64(len(w.Ops))
	player.OnProgress = func(done int) { progress.update(int64(len(r.Passes))*ops+int64(done), int64(f.passes)*ops) }
	player.OnEnd = func(err error) {
		if f.out != "" && (err == nil && len(r.Passes) == f.passes-1 || errors.Is(err, alloc.ErrOutOfMemory)) {
			snap = m.Snapshot()
		}
	}
	for i := range f.passes {
		pass, err := player.Pass()
		if err != nil {
			return snap, fmt.Errorf("pass %d: %w", i+1, err)
		}
		r.Passes = append(r.Passes, pass)
	}
	return snap, nil
}

// attach makes communicators of one rank each, which have nobody to pair segments with.
func (f *replayFlags) attach(ctx context.Context, m *segalloc.Memory) error {
	create := local.New
	if f.comms > 0 && m.Device().Info().Backend == string(segalloc.CUDA) {
		// There are no peers, so NCCL has no business listening on the network.
		if err := os.Setenv("NCCL_SOCKET_IFNAME", "lo"); err != nil {
			return err
		}
		lib, err := nccl.Load(f.nccl)
		if err != nil {
			return err
		}
		create = lib.CreateAll
	}
	for range f.comms {
		if _, err := create(ctx, []*hooks.Hooks{m.Hooks.WithAllPools()}); err != nil {
			return err
		}
	}
	return nil
}

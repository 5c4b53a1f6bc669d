// Package dump gets snapshots out of a running program: to a file when memory runs out
// ([OnOOM]) or a signal comes ([OnSignal]), and over HTTP ([Handler]). For a file at a
// moment of the program's choice, there is segalloc's Memory.Dump.
//
// A snapshot says most if the allocator was made with [alloc.WithHistory] and [alloc.WithStacks].
// A block makes three events, so a history should hold at least three times the allocations of a few steps.
// Allocation on a device pauses while its blocks and history are copied, and not while they are written.
// A snapshot of several devices sees them one after another, and has one settings string.
//
// # What a snapshot reveals
//
// It holds none of the contents of memory. It does hold function names, source paths and line numbers;
// the names of labels, pools and communicators; the settings and the device's model; and addresses, sizes
// and times, from which the shapes of a model and the size of a batch can be worked out.
//
// # Files
//
// Files appear whole or not at all, and only their owner can read them. The ranks of a job can share a directory,
// since a name has the cause, host, rank, process, device, time in UTC and a tag that is partly random:
//
//	segalloc-oom-node7-rank3-pid812-dev0-20260102T150405Z-TAG.pickle
//
// The rank is taken from RANK, OMPI_COMM_WORLD_RANK or SLURM_PROCID, if one of them is set.
//
// So that a job that keeps restarting does not fill the disk, each new file removes those of old runs.
// A run keeps the files of all its ranks, or of none. For each cause, oom and signal, these runs keep theirs:
//
//   - the first, and the first of the last 24 hours;
//   - the latest four;
//   - of the rest, the one with the most files;
//   - any that has written a file since this process called OnOOM or OnSignal. Another machine's clock may be a minute off.
//
// Only your own automatic files are removed. They are known by a checksum in the name, so rename or move a file to keep it.
package dump

import (
	"log/slog"
	"os"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/autodump"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// Source is what is dumped: a *segalloc.Memory, a segalloc.Devices, a *hooks.Hooks,
// or an [*alloc.Allocator], which alone leaves each segment's Registered empty.
type Source interface {
	Snapshot() *snapshot.Snapshot
	ObserveOOM(f func(e *alloc.OOMError, take func() *snapshot.Snapshot)) (cancel func())
	Logger() *slog.Logger
}

type config struct{ autodump.Config }

// Option is a setting for [OnOOM] or [OnSignal].
type Option func(*config)

// WithDir sets the directory for the files, which is made if need be.
// The default is $SEGALLOC_DUMP_DIR, or else the directory for temporary files.
func WithDir(dir string) Option { return func(c *config) { c.Dir = dir } }

// WithFormat chooses the format. The default is a plain pickle, which PyTorch's viewer opens.
func WithFormat(f snapfile.Format) Option { return func(c *config) { c.Format = f } }

// WithNotify has f called after each attempt to write a file, with the error if it failed.
// It runs on a goroutine of its own, with no lock held, and calls can overlap. An allocation
// that failed waits for it as it does for the file. A panic in it ends the program.
// Attempts are also logged.
func WithNotify(f func(path string, err error)) Option { return func(c *config) { c.Notify = f } }

func configOf(options []Option) autodump.Config {
	var c config
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	return c.Config
}

// OnOOM writes a snapshot, with the failure in its trace, when an allocation fails, until
// stop is called. The allocation waits for the file, for up to 30 seconds, and its
// [alloc.OOMError] names it. A function given to [alloc.WithOOMObserver] runs afterwards.
//
// So that a program can fail and retry in a loop, only the first three failures are all written.
// After that there is a pause between dumps, of a minute or 20 times as long as the last took.
// The first file and the latest two are kept, and the others removed.
//
// The snapshot is of the device that failed. Its trace ends with the failure, but for what other goroutines did just
// after it; without a history, the trace is that one event. If several goroutines fail at once, up to three take a snapshot,
// and all wait until those are written. A write that fails is logged and passed to [WithNotify], and leaves the
// allocation's error unchanged. There is no dump if [alloc.WithOOMHandler] makes room, if the request
// is for 2^60 bytes or more, or if a paused pool lacks the memory to resume.
//
// It returns an error if the directory cannot be written to. stop is never nil.
func OnOOM(src Source, options ...Option) (stop func(), err error) {
	return autodump.OnOOM(src, configOf(options))
}

// OnSignal writes a snapshot each time the process gets sig, such as syscall.SIGUSR1, until stop is
// called. Meanwhile the signal does not have its usual effect. stop waits for a dump that is under way.
// Signals that come during a dump make one more. The first file and the latest 15 are kept, and the others removed.
// It refuses a signal that cannot be caught, and SIGURG and SIGPROF, which Go's runtime uses.
//
// It returns an error if the directory cannot be written to. stop is never nil.
func OnSignal(src Source, sig os.Signal, options ...Option) (stop func(), err error) {
	return autodump.OnSignal(src, sig, configOf(options))
}

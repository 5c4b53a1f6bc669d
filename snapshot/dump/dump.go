// Package dump gets snapshots out of a running program: to a file when memory runs out
// ([OnOOM]) or a signal comes ([OnSignal]), and over HTTP ([Handler]). For a file at a
// moment of the program's choice, there is segalloc's Memory.Dump.
//
// A snapshot says most if the allocator was made with [alloc.WithHistory] and [alloc.WithStacks].
//
// Files appear whole or not at all, and only their owner can read them. Their names hold the
// cause, host, rank, process, device and time, and a random part, so a job can share a directory.
// The files of a program's first run and of its latest runs are kept, and the others are removed. To keep a file, rename it.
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

// WithDir sets where the files go, and is made if need be.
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
// It returns an error if the directory cannot be written to. stop is never nil.
func OnOOM(src Source, options ...Option) (stop func(), err error) {
	return autodump.OnOOM(src, configOf(options))
}

// OnSignal writes a snapshot each time the process gets sig, such as syscall.SIGUSR1, until stop is
// called. Meanwhile the signal does not have its usual effect. stop waits for a dump that is under way.
// The first file and the latest 15 are kept, and the others removed.
//
// It returns an error if the directory cannot be written to. stop is never nil.
func OnSignal(src Source, sig os.Signal, options ...Option) (stop func(), err error) {
	return autodump.OnSignal(src, sig, configOf(options))
}

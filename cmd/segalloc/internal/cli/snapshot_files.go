package cli

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// readSnapshot reads the file at path, or standard input for "-", and shows its progress. Its errors name the file.
func readSnapshot(cmd *cobra.Command, path string) (*snapshot.Snapshot, error) {
	p := newProgress(cmd, "reading "+inputName(path))
	defer p.stop()
	return readWatched(cmd, path, p)
}

func readWatched(cmd *cobra.Command, path string, p *progress) (*snapshot.Snapshot, error) {
	type result struct {
		snap *snapshot.Snapshot
		err  error
	}
	ctx, stdin, done := cmd.Context(), cmd.InOrStdin(), make(chan result, 1)
	go func() { // since nothing wakes a read from a silent pipe
		snap, err := readInput(stdin, path, func(in io.Reader, size int64) (*snapshot.Snapshot, error) {
			return snapfile.Read(&watchedReader{ctx: ctx, in: in, size: size, progress: p})
		})
		done <- result{snap, err}
	}()
	select {
	case r := <-done:
		return r.snap, r.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// watchedReader reports how much has been read, and fails once its context has ended.
type watchedReader struct {
	ctx        context.Context
	in         io.Reader
	done, size int64
	progress   *progress
}

func (r *watchedReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := r.in.Read(p)
	r.done += int64(n)
	r.progress.update(r.done, r.size)
	return n, err
}

// analyse returns what f makes of the snapshot at path, and shows its progress. Its errors name the file.
func analyse[O, R any](cmd *cobra.Command, path string, f func(*snapshot.Snapshot, O) (R, error), options O) (result R, err error) {
	snap, err := readSnapshot(cmd, path)
	if err != nil {
		return result, err
	}
	defer newProgress(cmd, "analysing "+inputName(path)).stop()
	if result, err = f(snap, options); err != nil {
		err = fmt.Errorf("%s: %w", inputName(path), err)
	}
	return result, err
}

// reportOn prints what f makes of the snapshot at path.
func reportOn[O any, R report](cmd *cobra.Command, path string, f func(*snapshot.Snapshot, O) (R, error), options O, asJSON bool) error {
	r, err := analyse(cmd, path, f, options)
	if err != nil {
		return err
	}
	return emit(cmd, r, asJSON)
}

// jobSource returns the snapshots that args name, and a function that erases the line which shows how far the work on them has come.
func jobSource(cmd *cobra.Command, args []string) (src rankfiles.Source, stop func()) {
	p := newProgress(cmd, "reading")
	return rankfiles.Source{
		Args: args,
		Open: func(path string) (*snapshot.Snapshot, error) { return readWatched(cmd, path, new(progress)) },
		Progress: func(path string, done, total int) {
			p.describe("reading " + inputName(path))
			p.update(int64(done), int64(total))
		},
	}, p.stop
}

// jobReport is a report that may lack some of its files.
type jobReport interface {
	report
	Err() error
}

// reportOnJob prints what f makes of the snapshots that args name. If it lacks some of them, it then fails with their errors.
func reportOnJob[O any, R jobReport](cmd *cobra.Command, args []string, f func(context.Context, rankfiles.Source, O) (R, error), options O, asJSON bool) error {
	src, stop := jobSource(cmd, args)
	r, err := f(cmd.Context(), src, options)
	stop()
	if err != nil {
		return err
	}
	if err := emit(cmd, r, asJSON); err != nil {
		return err
	}
	return r.Err()
}

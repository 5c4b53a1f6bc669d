package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// standard is the path that means standard input, or standard output.
const standard = "-"

// inputName is what messages call the file at path.
func inputName(path string) string {
	if path == standard {
		return "standard input"
	}
	return textfmt.Printable(path)
}

// readInput calls read with the file at path, or with stdin for "-", and its size if that is known. Its errors name the file.
func readInput[T any](stdin io.Reader, path string, read func(in io.Reader, size int64) (T, error)) (result T, err error) {
	in := stdin
	if path != standard {
		f, openErr := os.Open(path)
		if openErr != nil {
			return result, openErr
		}
		defer func() { err = errors.Join(err, f.Close()) }()
		in = f
	} else if _, terminal := columns(in); terminal {
		return result, usageError{errors.New("standard input is a terminal: pipe a file in, or name one in place of -")}
	}
	var size int64
	if f, ok := in.(*os.File); ok {
		switch info, err := f.Stat(); {
		case err != nil:
		case info.IsDir():
			return result, fmt.Errorf("%s is a directory: name a file in it", inputName(path))
		case info.Mode().IsRegular():
			size = info.Size()
		}
	}
	if result, err = read(in, size); err != nil {
		err = fmt.Errorf("%s: %w", inputName(path), err)
	}
	return result, err
}

// outputPath returns "-" for any name of standard output, such as /dev/stdout, so that no report follows the file there.
func outputPath(cmd *cobra.Command, path string) string {
	if out, ok := cmd.OutOrStdout().(*os.File); ok && !sameFile(path, os.DevNull) {
		x, errX := out.Stat()
		y, errY := os.Stat(path)
		if errX == nil && errY == nil && os.SameFile(x, y) {
			return standard
		}
	}
	return path
}

func sameFile(a, b string) bool {
	x, errA := os.Stat(a)
	y, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(x, y)
}

// writeOutput calls write for the file at path, which appears whole or not at all, or for standard
// output if path is "-". It shows progress, and returns the number of bytes.
func writeOutput(cmd *cobra.Command, path string, write func(io.Writer) error) (int64, error) {
	if path == standard { // where a progress line could land in the middle of the output
		out := &meter{ctx: cmd.Context(), w: cmd.OutOrStdout()}
		err := write(out)
		return out.bytes, err
	}
	ctx, release := interruptible(cmd.Context()) // a signal would otherwise leave the temporary file in place
	defer release()
	defer newProgress(cmd, "writing "+path).stop()

	out := &meter{ctx: ctx}
	err := atomicfile.Write(path, func(w io.Writer) error {
		if out.w = w; isTerminal(w) {
			return usageError{fmt.Errorf("%s is a terminal: name a file", textfmt.Printable(path))}
		}
		if err := write(out); err != nil {
			return err
		}
		return ctx.Err()
	})
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w: %s was not written", errInterrupted, textfmt.Printable(path))
	}
	return out.bytes, err
}

// meter counts what is written through it, and fails once its context has ended.
type meter struct {
	ctx   context.Context
	w     io.Writer
	bytes int64
}

func (m *meter) Write(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.w.Write(p)
	m.bytes += int64(n)
	return n, err
}

package cli

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// checkOut finds out before the work whether --out can take a snapshot.
func checkOut(cmd *cobra.Command, path string) error {
	switch {
	case path == "":
		return usageError{errors.New("--out: name a file, or - for standard output")}
	case path != standard:
		if err := atomicfile.Check(path); err != nil {
			return fmt.Errorf("cannot write %s: %w", textfmt.Printable(path), err)
		}
	case isTerminal(cmd.OutOrStdout()):
		return usageError{errors.New("--out: standard output is a terminal; pipe the snapshot into a command, or name a file")}
	}
	return nil
}

// snapshotOut is checkOut for a command that writes only snapshots. It returns the path to write, and the format that its name asks for.
func snapshotOut(cmd *cobra.Command, name string) (path string, format snapfile.Format, err error) {
	if other := formatNamed(name); other == toPprof || other == toPerfetto {
		return "", format, usageError{fmt.Errorf("--out %s: write a .pickle or .json file, and make a %s file of it with segalloc convert", textfmt.Printable(name), other)}
	}
	path = outputPath(cmd, name)
	return path, snapfile.FormatOf(name), checkOut(cmd, path)
}

// writeSnapshot escapes JSON that is bound for standard output, and so perhaps for a terminal.
func writeSnapshot(w io.Writer, path string, snap *snapshot.Snapshot, format snapfile.Format) error {
	if path == standard && format.JSON && !format.Gzip {
		w = textfmt.PrintableJSON(w)
	}
	return snapfile.Write(w, snap, format)
}

func saveSnapshot(cmd *cobra.Command, path string, snap *snapshot.Snapshot, format snapfile.Format) (bytes int64, err error) {
	return writeOutput(cmd, path, func(w io.Writer) error { return writeSnapshot(w, path, snap, format) })
}

// emitBeside is emit for a command that has written a snapshot to path. If that was standard output, the report goes to standard error.
func emitBeside(cmd *cobra.Command, path string, r report, asJSON bool) error {
	if path == standard {
		cmd.SetOut(cmd.ErrOrStderr())
	}
	return emit(cmd, r, asJSON)
}

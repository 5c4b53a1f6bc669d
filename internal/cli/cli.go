// Package cli is the segalloc command.
package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/launch"
)

// Exit codes.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitOutOfMemory = 3
)

// usageError is a mistake on the command line that only a command itself can see.
type usageError struct{ error }

// Run runs the command line args, and returns the exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	parsed := false
	root := &cobra.Command{
		Use:              "segalloc",
		Short:            "A caching GPU memory allocator whose segments stay registered with NCCL",
		SilenceErrors:    true,
		SilenceUsage:     true,
		PersistentPreRun: func(*cobra.Command, []string) { parsed = true },
	}
	root.AddCommand(statsCommand(), topCommand(), explainCommand(), diffCommand(), convertCommand(), viewCommand(), dumpCommand())
	root.AddCommand(replayCommand(), doctorCommand(), hangCommand(), launchCommand(), probeCommand())
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	root.PrintErrln("segalloc:", err)
	if _, usage := errors.AsType[usageError](err); usage || !parsed {
		root.PrintErrf("Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	if failed, ok := errors.AsType[*launch.Error](err); ok {
		return failed.Status
	}
	if errors.Is(err, alloc.ErrOutOfMemory) {
		return exitOutOfMemory
	}
	return exitFailure
}

// report is a command's result. Its String is the form for people.
type report interface{ fmt.Stringer }

func emit(cmd *cobra.Command, r report, asJSON bool) error {
	if !asJSON {
		_, err := io.WriteString(cmd.OutOrStdout(), r.String())
		return err
	}
	out := json.NewEncoder(cmd.OutOrStdout())
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(r)
}

const ncclUsage = "the NCCL library to load (default: $SEGALLOC_NCCL, or else libnccl.so.2)"

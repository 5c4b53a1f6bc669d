// Package cli is the segalloc command.
package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/bench/replay"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/launch"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// Exit codes.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitOutOfMemory = 3 // or a check found too much memory in use
	exitLacks       = 4 // the file is sound, but does not hold what the command needs
	exitInterrupted = 130
)

// usageError is a mistake on the command line that only a command itself can see.
type usageError struct{ error }

// statusError is an exit code, of a command that has said all that it has to say.
type statusError int

func (e statusError) Error() string { return fmt.Sprintf("exit status %d", int(e)) }

// exitStatus returns an error for which Run prints nothing, and returns n.
func exitStatus(n int) error { return statusError(n) }

// statusWith is exitStatus for a command that has also met a lesser error, which it prints if that is not nil.
func statusWith(cmd *cobra.Command, n int, lesser error) error {
	if lesser != nil {
		cmd.PrintErrln("segalloc:", textfmt.PrintableLines(lesser.Error()))
	}
	return exitStatus(n)
}

// Run runs the command line args, and returns the exit code.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	parsed := false
	root := rootCommand()
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }
	args = append([]string{}, args...) // nil would mean os.Args
	if len(args) > 0 && args[0] == "--version" {
		args[0] = "version"
	}
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	addCompletionCommand(root)
	addHelp(root)

	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[statusError](err); ok {
		return int(status)
	}
	root.PrintErrln("segalloc:", printableError(err, args))
	if _, usage := errors.AsType[usageError](err); usage || !parsed {
		root.PrintErrf("Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitUsage
	}
	return exitCode(err)
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "segalloc",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, c := range commands {
			c.GroupID = title
		}
		root.AddCommand(commands...)
	}
	group("Read a memory snapshot, PyTorch's or segalloc's:", explainCommand(), viewCommand(), statsCommand(), topCommand(), stepsCommand(), diffCommand(), checkCommand())
	group("Make a snapshot:", dumpCommand(), replayCommand(), convertCommand())
	group("Run and check a job:", launchCommand(), doctorCommand(), stressCommand(), hangCommand(), probeCommand())
	root.AddCommand(versionCommand())
	root.Flags().Bool("version", false, "the same as the version command") // for the help; Run sees to it
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	return root
}

func exitCode(err error) int {
	switch failed, launched := errors.AsType[*launch.Error](err); {
	case launched:
		return failed.Status
	case errors.Is(err, errInterrupted):
		return exitInterrupted
	case errors.Is(err, alloc.ErrOutOfMemory):
		return exitOutOfMemory
	case errors.Is(err, analysis.ErrLacks), errors.Is(err, replay.ErrNoTrace):
		return exitLacks
	}
	return exitFailure
}

// printableError keeps the lines of a message, but not those of a file's name that it quotes.
func printableError(err error, args []string) string {
	text := err.Error()
	for _, arg := range args {
		if strings.Contains(arg, "\n") {
			_, value, _ := strings.Cut(arg, "=")
			text = strings.NewReplacer(arg, textfmt.Printable(arg), value, textfmt.Printable(value)).Replace(text)
		}
	}
	return textfmt.PrintableLines(text)
}

// report is a command's result. Its String is the form for people.
type report interface{ fmt.Stringer }

// emit prints a report, with nothing in it that a terminal might obey.
func emit(cmd *cobra.Command, r report, asJSON bool) error {
	if !asJSON {
		_, err := io.WriteString(cmd.OutOrStdout(), textfmt.PrintableLines(r.String()))
		return err
	}
	var text bytes.Buffer
	out := json.NewEncoder(&text)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	if err := out.Encode(r); err != nil {
		return err
	}
	_, err := cmd.OutOrStdout().Write(textfmt.AppendPrintableJSON(nil, text.Bytes()))
	return err
}

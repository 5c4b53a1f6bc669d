package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/textfmt"
)

func hangCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "hang DUMP...",
		Short: "Say from the ranks' dumps why a job hung",
		Long: `Hang compares the dumps of a job's ranks. It names the rank that never arrived, the
first operation on which ranks disagree, or the ranks that issued groups in different orders.
It reads segalloc's dumps, and those of PyTorch's flight recorder as pickles or JSON.
A DUMP is a file, a directory of them, or - for standard input.
It exits with status 0 if nothing is wrong, 1 if something is, and 2 if it cannot read the dumps.`,
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(),
		RunE: func(cmd *cobra.Command, args []string) error {
			dumps, notes, err := readDumps(cmd.Context(), args, cmd.InOrStdin())
			if err != nil {
				return usageError{errors.New(textfmt.Printable(err.Error()))}
			}
			r := flight.Analyze(dumps...)
			r.Notes = append(notes, r.Notes...)
			if err := emit(cmd, r, asJSON); err != nil || len(r.Findings) == 0 {
				return err
			}
			return errors.New("the dumps show a fault")
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

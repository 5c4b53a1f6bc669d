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
		Use:               "hang DUMP...",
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

package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var library string
	var asJSON bool
	cmd := &cobra.Command{
		Use:  "doctor",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			r := doctor.Examine(cmd.Context(), doctor.ThisMachine(library))
			if err := emit(cmd, r, asJSON); err != nil || r.OK {
				return err
			}
			return errors.New("some checks failed")
		},
	}
	cmd.Flags().StringVar(&library, "nccl", "", ncclUsage)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	completeFlag(cmd, "nccl", files())
	return cmd
}

// probeCommand is the child process of doctor.
func probeCommand() *cobra.Command {
	return &cobra.Command{
		Use:    doctor.ProbeCommand + " GPU...",
		Hidden: true,
		Args:   cobra.MinimumNArgs(1),
		RunE:   func(cmd *cobra.Command, args []string) error { return doctor.Probe(cmd.Context(), args) },
	}
}

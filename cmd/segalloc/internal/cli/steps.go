package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/analysis"
)

func stepsCommand() *cobra.Command {
	var o analysis.StepsOptions
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "steps FILE",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeArgs(files(inputEndings...)),
		RunE: func(cmd *cobra.Command, args []string) error {
			if o.N < 0 {
				return usageError{errors.New("-n must not be negative")}
			}
			return reportOn(cmd, args[0], analysis.Steps, o, asJSON)
		},
	}
	cmd.Flags().IntVarP(&o.N, "count", "n", 40, "the most steps that the text shows: the first, the last and the highest; 0 shows all")
	deviceFlag(cmd, &o.Device, "the device to look at (default: the one that failed, or else the busiest)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON, which has every step")
	return cmd
}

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
		Use:   "steps FILE",
		Short: "Show the memory of each step of the program's loop",
		Long: `Steps gives a row for each step of a training or serving loop: what is allocated at its
start, at its peak and at its end, what is reserved, and how often it allocated and called the
driver. The steps are those that annotations mark, or else they are inferred from what recurs.

` + fileUsage,
		Example: `  segalloc steps snapshot.pickle
  segalloc steps snapshot.pickle -n 0 --json`,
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

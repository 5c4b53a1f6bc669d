package cli

import (
	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/internal/analysis"
)

func statsCommand() *cobra.Command {
	var o analysis.StatsOptions
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "stats FILE...",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(inputEndings...),
		RunE: func(cmd *cobra.Command, args []string) error {
			if rankfiles.Several(args) {
				return reportOnJob(cmd, args, ranks.Stats, o, asJSON)
			}
			return reportOn(cmd, args[0], analysis.Stats, o, asJSON)
		},
	}
	deviceFlag(cmd, &o.Device, "the one device to sum up (default: all)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

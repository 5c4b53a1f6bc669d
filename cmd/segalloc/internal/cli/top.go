package cli

import (
	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/internal/analysis"
)

func topCommand() *cobra.Command {
	var o analysis.TopOptions
	var g groupFlags
	var m momentFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:               "top FILE...",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(inputEndings...),
		RunE: func(cmd *cobra.Command, args []string) error {
			at, err := m.when()
			if err != nil {
				return err
			}
			o.At = at
			o.By, o.N, o.Skip, o.WholeStacks = g.by, g.n, g.skip, g.stacks
			if err := g.check(); err != nil {
				return err
			}
			if rankfiles.Several(args) {
				return reportOnJob(cmd, args, ranks.Top, o, asJSON)
			}
			return reportOn(cmd, args[0], analysis.Top, o, asJSON)
		},
	}
	m.add(cmd)
	g.add(cmd, analysis.BySite, 20, "the most holders to list")
	deviceFlag(cmd, &o.Device, "the device to look at (default: the one that failed, or else the busiest)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

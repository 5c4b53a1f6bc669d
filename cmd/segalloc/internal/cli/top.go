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
		Use:   "top FILE...",
		Short: "Say who holds the memory, now or at the peak",
		Long: `Top ranks the lines of your program by the memory that they hold. A block goes to the
innermost frame of its stack that is yours, and not PyTorch's or a library's. Blocks
without a stack go by their label, and in a file with neither, by their size.

With --by category it says how much is parameters, gradients, optimizer state, activations
and temporaries. With --by phase it goes by the annotations of record_function.

` + jobUsage,
		Example: `  segalloc top snapshot.pickle
  segalloc top snapshot.pickle --peak -n 5 --stacks
  segalloc top snapshot.pickle --peak --by category
  segalloc top snapshot.pickle --at failure --skip mylib/layers/
  segalloc top snapshots/ --peak`,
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

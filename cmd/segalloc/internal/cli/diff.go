package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/snapshot"
)

func diffCommand() *cobra.Command {
	var o analysis.DiffOptions
	var g groupFlags
	var m momentFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use: "diff A [B]",
		Args: func(cmd *cobra.Command, args []string) error {
			if o.From != "" {
				return cobra.RangeArgs(1, 2)(cmd, args)
			}
			return cobra.ExactArgs(2)(cmd, args)
		},
		ValidArgsFunction: completeArgs(files(inputEndings...), files(inputEndings...)),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 2 && args[0] == standard && args[1] == standard {
				return usageError{errors.New("only one of the two files can be standard input")}
			}
			if o.At, err = m.when(); err != nil {
				return err
			}
			o.By, o.N, o.Skip, o.WholeStacks = g.by, g.n, g.skip, g.stacks
			if err := g.check(); err != nil {
				return err
			}
			snaps := make([]*snapshot.Snapshot, len(args))
			for i, path := range args {
				if snaps[i], err = readSnapshot(cmd, path); err != nil {
					return err
				}
			}
			p := newProgress(cmd, "comparing")
			d, err := analysis.Diff(snaps[0], snaps[len(snaps)-1], o)
			if p.stop(); err != nil {
				return err
			}
			return emit(cmd, d, asJSON)
		},
	}
	m.add(cmd)
	momentFlag(cmd, &o.From, "from", "the moment of A (default: that of --at)")
	g.add(cmd, analysis.ByStack, 10, "the most groups to list that grew, and that shrank")
	deviceFlag(cmd, &o.Device, "the one device to compare, which both files must have (default: see below)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

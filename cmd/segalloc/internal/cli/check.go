package cli

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/peakcheck"
)

type checkFlags struct {
	options   peakcheck.Options
	tolerance string
	asJSON    bool
}

func checkCommand() *cobra.Command {
	var f checkFlags
	cmd := &cobra.Command{
		Use:               "check FILE...",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(inputEndings...),
		RunE:              f.run,
	}
	flags := cmd.Flags()
	sizeFlag(cmd, &f.options.Max, "max", "the most that may be live on one device, such as 70GiB")
	flags.StringVar(&f.options.Baseline, "baseline", "", "the `file` or folder of an earlier run")
	flags.StringVar(&f.tolerance, "tolerance", "2%", "how far a peak may pass its baseline: a percentage or a `size`")
	flags.StringSliceVar(&f.options.Skip, "skip", nil, skipUsage)
	flags.BoolVar(&f.options.Partial, "partial", false, "let a file pass although it shows only a part of the run")
	deviceFlag(cmd, &f.options.Device, "the one device to check (default: all)")
	flags.BoolVar(&f.asJSON, "json", false, "print JSON")
	completeFlag(cmd, "baseline", files(inputEndings...))
	return cmd
}

func (f *checkFlags) run(cmd *cobra.Command, args []string) error {
	if err := f.parse(cmd, args); err != nil {
		return usageError{err}
	}
	src, stop := jobSource(cmd, args)
	r, err := peakcheck.Run(cmd.Context(), src, f.options)
	stop()
	if err != nil {
		return err
	}
	if err := emit(cmd, r, f.asJSON); err != nil {
		return err
	}
	if r.Exceeded() {
		return statusWith(cmd, exitOutOfMemory, r.Err())
	}
	return r.Err()
}

func (f *checkFlags) parse(cmd *cobra.Command, args []string) (err error) {
	baseline := f.options.Baseline
	switch {
	case baseline == "" && cmd.Flags().Changed("baseline"): // An unset variable of the shell must not turn the check off.
		return errors.New("--baseline: name a file or a folder")
	case baseline == "" && f.options.Max == 0:
		return errors.New("give a budget with --max, or an earlier run with --baseline")
	case baseline == "" && cmd.Flags().Changed("tolerance"):
		return errors.New("--tolerance needs --baseline")
	case baseline == standard && slices.Contains(args, standard):
		return errors.New("only one file can be standard input")
	}
	f.options.Tolerance, err = peakcheck.ParseTolerance(f.tolerance)
	if err != nil {
		return errors.New("--tolerance: " + err.Error())
	}
	return nil
}

package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks"
	"github.com/segalloc/segalloc/cmd/segalloc/internal/ranks/rankfiles"
	"github.com/segalloc/segalloc/internal/analysis"
)

type explainFlags struct {
	options       analysis.ExplainOptions
	asJSON, check bool
}

func explainCommand() *cobra.Command {
	var f explainFlags
	cmd := &cobra.Command{
		Use:               "explain FILE...",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: files(inputEndings...),
		RunE: func(cmd *cobra.Command, args []string) error {
			if rankfiles.Several(args) {
				return f.explainJob(cmd, args)
			}
			return f.explainFile(cmd, args[0])
		},
	}
	deviceFlag(cmd, &f.options.Device, "the device to explain (default: the one that failed, or else the busiest)")
	sizeFlag(cmd, &f.options.Limit, "limit", "the most that may be reserved, such as 8GiB (default: inferred from the file)")
	sizeFlag(cmd, &f.options.Request, "request", "the size of a request that failed, for a file that does not record it")
	cmd.Flags().BoolVar(&f.check, "check", false, "look at every device, and exit with status 3 if something is wrong with any")
	cmd.Flags().BoolVar(&f.asJSON, "json", false, "print JSON")
	return cmd
}

func (f *explainFlags) explainFile(cmd *cobra.Command, path string) error {
	snap, err := readSnapshot(cmd, path)
	if err != nil {
		return err
	}
	explain := analysis.Explain
	if f.check {
		if rankfiles.Empty(snap) {
			return nothingToCheck(inputName(path))
		}
		explain = ranks.ExplainEveryDevice
	}
	p := newProgress(cmd, "replaying")
	f.options.Progress = func(done, total int) { p.update(int64(done), int64(total)) }
	e, err := explain(cmd.Context(), snap, f.options)
	p.stop()
	if err != nil {
		return err
	}
	if err := emit(cmd, e, f.asJSON); err != nil {
		return err
	}
	if f.check && !e.Sound() {
		return exitStatus(exitOutOfMemory)
	}
	return nil
}

func (f *explainFlags) explainJob(cmd *cobra.Command, args []string) error {
	src, stop := jobSource(cmd, args)
	e, err := ranks.Explain(cmd.Context(), src, f.options)
	stop()
	if err != nil {
		return err
	}
	if err := emit(cmd, e, f.asJSON); err != nil {
		return err
	}
	switch {
	case f.check && !e.Sound():
		return statusWith(cmd, exitOutOfMemory, e.Err())
	case f.check && e.Err() == nil && e.Empty() != "":
		return nothingToCheck(e.Empty())
	}
	return e.Err()
}

func nothingToCheck(name string) error {
	return fmt.Errorf("%s: %w: it holds no memory and no events, so there is nothing to check", name, analysis.ErrLacks)
}

package cli

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/launch"
)

func launchCommand() *cobra.Command {
	c := launch.Config{EndOrphans: true}
	cmd := &cobra.Command{
		Use:               "launch -n N [flags] -- PROGRAM [ARG...]",
		ValidArgsFunction: files(),
		RunE: func(cmd *cobra.Command, args []string) error {
			c.Command, c.Stdout, c.Stderr = args, cmd.OutOrStdout(), cmd.ErrOrStderr()
			if err := c.Check(); err != nil {
				return usageError{err}
			}
			signals, pipes := make(chan os.Signal, 2), make(chan os.Signal, 1)
			signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT)
			if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
				signal.Notify(signals, syscall.SIGHUP)
			}
			defer signal.Stop(signals)
			signal.Notify(pipes, syscall.SIGPIPE) // so that the write fails instead
			defer signal.Stop(pipes)
			c.Signals = signals
			return launch.Run(cmd.Context(), c)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows the program is its own
	flags.IntVarP(&c.Ranks, "ranks", "n", 0, "how many ranks to start, from 1 to 1,024 (required)")
	flags.IntVar(&c.Tolerate, "tolerate", 0, "how many ranks may fail without ending the rest (default 0)")
	flags.DurationVar(&c.Grace, "grace", 10*time.Second, "the time between asking a rank to end and killing it")
	flags.BoolVar(&c.Prefix, "prefix", false, "start each line of output with its rank")
	return cmd
}

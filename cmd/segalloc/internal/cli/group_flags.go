package cli

import (
	"errors"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/internal/analysis"
)

// groupFlags are the flags of the commands that sum blocks by who allocated them.
type groupFlags struct {
	by     analysis.Grouping
	n      int
	skip   []string
	stacks bool
}

func (g *groupFlags) add(cmd *cobra.Command, by analysis.Grouping, n int, nUsage string) {
	choiceFlag(cmd, &g.by, "by", "what to group blocks by: %s (default "+string(by)+")", analysis.Groupings()...)
	flags := cmd.Flags()
	flags.IntVarP(&g.n, "count", "n", n, nUsage+"; 0 lists all")
	flags.StringSliceVar(&g.skip, "skip", nil, skipUsage)
	flags.BoolVar(&g.stacks, "stacks", false, "group by stack, and show every frame")
}

func (g *groupFlags) check() error {
	switch {
	case g.n < 0:
		return usageError{errors.New("-n " + strconv.Itoa(g.n) + ": it must not be negative")}
	case g.stacks && g.by != "" && g.by != analysis.ByStack:
		return usageError{errors.New("--stacks groups by stack, and so cannot go with --by " + string(g.by))}
	}
	return nil
}

// momentFlags are the flags that choose a moment of a recording.
type momentFlags struct {
	at   analysis.When
	peak bool
}

func (m *momentFlags) add(cmd *cobra.Command) {
	momentFlag(cmd, &m.at, "at", "the moment: now, peak, failure, or a number of events (default now)")
	cmd.Flags().BoolVar(&m.peak, "peak", false, "the same as --at peak")
}

// when returns the moment that was chosen. It is empty if none was.
func (m *momentFlags) when() (analysis.When, error) {
	if !m.peak {
		return m.at, nil
	}
	if m.at != "" && m.at != analysis.AtPeak {
		return "", usageError{errors.New("--peak and --at name different moments")}
	}
	return analysis.AtPeak, nil
}

// momentFlag adds a flag that takes a moment.
func momentFlag(cmd *cobra.Command, at *analysis.When, name, usage string) {
	cmd.Flags().Var(checkedFlag{"moment", func(text string) error {
		when, ok := analysis.ParseWhen(text)
		if !ok {
			return errors.New("choose now, peak or failure, or give a number of events")
		}
		*at = when
		return nil
	}}, name, usage)
	completeFlag(cmd, name, oneOf(analysis.AtNow, analysis.AtPeak, analysis.AtFailure))
}

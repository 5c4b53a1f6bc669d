package cli

import (
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/settings"
)

// The endings of the files that the shell offers. An argument or flag that asks for nothing is offered nothing.
var (
	snapshotEndings = orGzipped("pickle", "pkl", "json")
	inputEndings    = slices.Concat(snapshotEndings, orGzipped("csv"))
)

var policies = []string{alloc.Lean.String(), alloc.Tight.String(), alloc.Torch.String()}

// addCompletionCommand adds cobra's, once root has its output. Left to itself, it would answer
// an unknown shell with its help and success, and that would be saved as the script.
func addCompletionCommand(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	if cmd, _, err := root.Find([]string{"completion"}); err == nil {
		cmd.RunE = func(*cobra.Command, []string) error {
			return usageError{errors.New("name a shell: bash, zsh or fish")}
		}
	}
}

func orGzipped(endings ...string) (all []string) {
	for _, ending := range endings {
		all = append(all, ending, ending+".gz")
	}
	return all
}

// files offers directories, and the files with one of some endings; with none, all files.
func files(endings ...string) cobra.CompletionFunc {
	if len(endings) == 0 {
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	}
	return cobra.FixedCompletions(endings, cobra.ShellCompDirectiveFilterFileExt)
}

func oneOf[T ~string](choices ...T) cobra.CompletionFunc {
	return cobra.FixedCompletions(texts(choices), cobra.ShellCompDirectiveNoFileComp)
}

// completeArgs completes each of a command's arguments with its own function.
func completeArgs(each ...cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(each) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return each[len(args)](cmd, args, typed)
	}
}

func completeFlag(cmd *cobra.Command, name string, f cobra.CompletionFunc) {
	_ = cmd.RegisterFlagCompletionFunc(name, f) // it fails for a misspelt name, which the tests find
}

// completeConf completes the last pair of a settings string. It leaves out the keys that never have an effect.
func completeConf(_ *cobra.Command, _ []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
	earlier := typed[:strings.LastIndex(typed, ",")+1]
	for key, values := range settings.Effective() {
		start := earlier + key + ":"
		if !strings.HasPrefix(typed, start) {
			values = []string{""}
		}
		for _, value := range values {
			if strings.HasPrefix(start+value, typed) {
				offers = append(offers, start+value)
			}
		}
	}
	slices.Sort(offers)
	return offers, cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
}

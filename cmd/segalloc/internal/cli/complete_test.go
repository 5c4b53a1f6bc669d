package cli_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/internal/settings"
)

// offers asks what the shells' scripts ask. Real shells are tested in e2e/install.
func offers(t *testing.T, line string) (words []string, directive string) {
	code, stdout, stderr := run(t, "", append([]string{cobra.ShellCompNoDescRequestCmd}, strings.Split(line, " ")...)...)
	require.Zero(t, code, stderr)
	words = strings.Fields(stdout)
	return words[:len(words)-1], words[len(words)-1]
}

func TestCompletion(t *testing.T) {
	const (
		snapshots = "pickle pickle.gz pkl pkl.gz json json.gz"
		inputs    = snapshots + " csv csv.gz"
	)
	for directive, cases := range map[cobra.ShellCompDirective]map[string]string{
		cobra.ShellCompDirectiveNoFileComp: {
			"ver":               "version",
			"--ver":             "--version",
			"replay --backend ": "auto cuda host sim",
			"stress --backend ": "auto cuda host sim",
			"replay --policy=":  "lean tight torch",
			"convert a --to ":   "pickle json pprof perfetto",
			"top --at ":         "now peak failure",
			"top --by ":         "site stack category phase module file label size",
			"diff --by ":        "site stack category phase module file label size",
			"replay --passes ":  "", "explain --limit ": "", "launch -n ": "",
			"diff a b ": "", "convert a b ": "", "dump ": "", "doctor ": "", "version ": "", "stress ": "",
		},
		cobra.ShellCompDirectiveFilterFileExt: {
			"explain ": inputs, "view ": inputs, "stats --json ": inputs, "top ": inputs, "replay ": inputs,
			"stats a ": inputs, "check a ": inputs, "check --baseline ": inputs, "convert ": inputs, "diff ": inputs, "diff a ": inputs,
			"replay -o ": snapshots, "dump --out ": snapshots, "view -o ": "html",
		},
		cobra.ShellCompDirectiveDefault: {
			"convert a ": "", "hang a b ": "", "convert -o ": "", "doctor --nccl ": "", "replay --nccl ": "", "stress --nccl ": "", "launch -n 2 -- ": "", "launch -n 2 train ": "",
		},
		cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace: {
			"replay --conf max_":                   "max_non_split_rounding_mb: max_split_size_mb:",
			"replay --conf policy:t":               "policy:tight policy:torch",
			"replay --conf policy:torch,de":        "policy:torch,debug:",
			"replay --conf policy:torch,debug:":    "policy:torch,debug:False policy:torch,debug:True",
			"replay --conf policy:torch,limit:":    "",
			"replay --conf policy:torch,nonsense:": "",
		},
	} {
		for line, want := range cases {
			words, got := offers(t, line)
			assert.Equal(t, want, strings.Join(words, " "), line)
			assert.Equal(t, fmt.Sprintf(":%d", directive), got, line)
		}
	}
}

func TestTheSettingsOfferedExist(t *testing.T) {
	keys, _ := offers(t, "replay --conf ")
	require.NotEmpty(t, keys)
	for _, key := range keys {
		assert.NotContains(t, fmt.Sprint(settings.Check(key+"x")), "unknown setting")
		pairs, _ := offers(t, "replay --conf "+key)
		for _, pair := range pairs {
			assert.NoError(t, settings.Check(pair))
		}
	}
}

func TestCompletionNeedsAKnownShell(t *testing.T) {
	for line, want := range map[string]int{"completion bash": 0, "completion zsh": 0, "completion fish": 0, "completion": 2, "completion csh": 2} {
		code, stdout, _ := run(t, "", strings.Fields(line)...)
		assert.Equal(t, want, code, line)
		assert.Equal(t, want == 0, stdout != "", line)
	}
}

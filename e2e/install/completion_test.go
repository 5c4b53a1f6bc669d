package install_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// shellsVariable names a prefix with bin/zsh, bin/fish and share/bash-completion. If it is set, a missing one fails the test.
const shellsVariable = "SEGALLOC_SHELLS"

// completions pairs what is typed with what one Tab makes of it, among the files that completion writes.
var completions = []struct {
	typed, want string
	byEnding    bool // only one of the files that start so is of the right kind
}{
	{typed: "expl", want: "explain"},
	{typed: "replay --bac", want: "replay --backend"},
	{typed: "replay --backend s", want: "replay --backend sim"},
	{typed: "replay --policy=ti", want: "replay --policy=tight"},
	{typed: "top --by la", want: "top --by label"},
	{typed: "convert a --to pp", want: "convert a --to pprof"},
	{typed: "replay --conf policy:torch,max_s", want: "replay --conf policy:torch,max_split_size_mb:"},
	{typed: "replay --conf policy:ti", want: "replay --conf policy:tight"},
	{typed: "replay --passes tr", want: "replay --passes tr"},
	{typed: "launch -n 2 -- ./tr", want: "launch -n 2 -- ./train"},
	{typed: "stats dumps/r", want: "stats dumps/rank0.json"},
	{typed: "explain oo", want: "explain oom.pickle.gz", byEnding: true},
	{typed: "view a -o oo", want: "view a -o oom.html", byEnding: true},
}

// completion tries the scripts of an unpacked archive, each in its real shell.
func (s site) completion(t *testing.T, top string) {
	prefix := os.Getenv(shellsVariable)
	need := func(t *testing.T, path string, err error) string {
		if err != nil && prefix != "" {
			t.Fatal(err)
		} else if err != nil {
			t.Skip(err)
		}
		return path
	}
	shell := func(t *testing.T, name string) string {
		if prefix != "" {
			name = filepath.Join(prefix, "bin", name)
		}
		path, err := exec.LookPath(name)
		return need(t, path, err)
	}
	dir, home, scripts := t.TempDir(), t.TempDir(), filepath.Join(top, "completions")
	for _, name := range []string{"oom.pickle.gz", "oom.html", "oom.tar.gz", "train", "dumps/rank0.json"} {
		write(t, filepath.Join(dir, name), "")
	}
	s = s.with("PATH="+top+":"+os.Getenv("PATH"), "HOME="+home, "XDG_CONFIG_HOME="+home, "XDG_DATA_HOME="+home, "XDG_CACHE_HOME="+home, "INPUTRC=/dev/null", "TERM=dumb")

	// keys types each line and a Tab, then goes to its start and makes it a command that appends it to out.
	keys := func(out string) (text string) {
		for _, c := range completions {
			text += "segalloc " + c.typed + "\t\x01echo >>" + out + " \n"
		}
		return text + "exit\n"
	}
	check := func(t *testing.T, out string) {
		var want string
		for _, c := range completions {
			want += "segalloc " + c.want + "\n"
		}
		assert.Equal(t, want, read(t, out))
	}

	t.Run("bash", func(t *testing.T) {
		library := filepath.Join(cmp.Or(prefix, "/usr"), "share/bash-completion/bash_completion")
		_, err := os.Stat(library)
		out := filepath.Join(home, "bash.out")
		cmd := s.command(t, dir, "bash", "--norc", "-i")
		cmd.Stdin = strings.NewReader(". " + need(t, library, err) + "; . " + scripts + "/segalloc.bash\n" + keys(out))
		screen, err := cmd.CombinedOutput()
		assert.NoError(t, err, "%s", screen)
		check(t, out)
	})
	t.Run("zsh", func(t *testing.T) {
		// Its editor needs a terminal, which another zsh provides.
		const drive = `zmodload zsh/zpty; zpty z $1 -f -i
			zpty -w z "bindkey -e; fpath=($2 \$fpath); autoload -U compinit; compinit -u -D"
			zpty -w -n z $3; zpty -r z`
		zsh, out := shell(t, "zsh"), filepath.Join(home, "zsh.out")
		s.with("TERM=vt100").run(t, dir, zsh, "-f", "-c", drive, "zsh", zsh, scripts, keys(out))
		check(t, out)
	})
	t.Run("fish", func(t *testing.T) {
		fish := shell(t, "fish")
		for _, c := range completions {
			var offered []string
			for line := range strings.Lines(s.run(t, dir, fish, "--no-config", "-c", `source $argv[1]; complete -C $argv[2]`, scripts+"/segalloc.fish", "segalloc "+c.typed)) {
				offered = append(offered, strings.Fields(line)[0])
			}
			switch word := c.want[strings.LastIndex(c.want, " ")+1:]; {
			case c.want == c.typed:
				assert.Empty(t, offered, c.typed)
			case c.byEnding: // cobra's script for fish offers every file
				assert.Contains(t, offered, word, c.typed)
			default:
				assert.Contains(t, offered, word, c.typed)
				assert.LessOrEqual(t, len(offered), 2, c.typed) // the script adds a twin where no space should follow
			}
		}
	})
}

package cli_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLaunch(t *testing.T) {
	for _, c := range []struct {
		args           []string
		code           int
		stdout, stderr string
	}{
		{[]string{"-n", "1", "--prefix", "sh", "-c", "echo $0", "--tolerate"}, 0, "[0] --tolerate\n", "^$"},
		{[]string{"-n", "2", "--", "sh", "-c", "exit $((RANK*9))"}, 9, "", "^segalloc: rank 1 exited with status 9\n$"},
		{[]string{"-n", "2", "--tolerate", "1", "--", "sh", "-c", "exit $RANK"}, 0, "", "the others go on"},
		{[]string{"-n", "1", "--", "sh", "-c", "kill -TERM $PPID; while :; do :; done"}, 143, "", "ended by SIGTERM"},
		{[]string{"-n", "1", "--", "sh", "-c", "trap 'echo saved; exit' QUIT; kill -QUIT $PPID; while :; do :; done"}, 131, "saved\n", "ended by SIGQUIT"},
		{[]string{"-n", "2"}, 2, "", "no program"},
		{[]string{"--", "true"}, 2, "", "number of ranks"},
		{[]string{"-n", "2", "--tolerate", "2", "true"}, 2, "", "from 0 to 1 failures"},
		{[]string{"-n", "2", "--grace", "-1s", "true"}, 2, "", "negative"},
	} {
		code, stdout, stderr := run(t, "", append([]string{"launch"}, c.args...)...)
		assert.Equal(t, c.code, code, c.args)
		assert.Equal(t, c.stdout, stdout, c.args)
		assert.Regexp(t, c.stderr, stderr, c.args)
	}
}

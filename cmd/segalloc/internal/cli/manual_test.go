package cli_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// In the manual, a line of three dots stands for output that is left out.
func TestTheManualShowsWhatTheCommandsPrint(t *testing.T) {
	t.Chdir("../../../..")
	pages, err := filepath.Glob("docs/*.md")
	require.NoError(t, err)
	examples := 0
	for _, page := range pages {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for _, example := range regexp.MustCompile("(?s)\\$ segalloc ([^\n]*)\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
			examples++
			_, stdout, _ := run(t, "", strings.Fields(example[1])...)
			shown := strings.ReplaceAll(regexp.QuoteMeta(example[2]), `\.\.\.`+"\n", ".*")
			assert.Regexp(t, "(?s)^"+shown+"$", stdout, "in %s", page)
		}
	}
	assert.Positive(t, examples)
}

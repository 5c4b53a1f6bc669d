package install_test

import (
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (s site) archives(t *testing.T) {
	clone := s.clone(t)
	s.run(t, clone, "make", "dist")
	sums := read(t, clone, "dist", "SHA256SUMS")
	assert.Regexp(t, `^(\w{64}  segalloc-v.*-`+s.commit+`-(darwin|linux)-(amd64|arm64)\.tar\.gz\n){4}$`, sums)

	native, err := filepath.Glob(filepath.Join(clone, "dist", "*-"+runtime.GOOS+"-"+runtime.GOARCH+".tar.gz"))
	require.NoError(t, err)
	require.Len(t, native, 1)
	dir := t.TempDir()
	s.run(t, dir, "tar", "xzf", native[0])
	top := filepath.Join(dir, strings.TrimSuffix(filepath.Base(native[0]), ".tar.gz"))
	for doc := range strings.FieldsSeq(s.run(t, clone, "git", "ls-files", ":(glob)*.md", "docs", ":(glob)contrib/*/README.md")) {
		assert.Equal(t, read(t, clone, doc), read(t, top, doc), doc)
	}
	s.checkCommand(t, filepath.Join(top, "segalloc"), hasNVML)

	t.Run("completion", func(t *testing.T) { s.completion(t, top) })
	t.Run("a clone with no remote and another umask gives the same bytes", func(t *testing.T) {
		other := t.TempDir()
		s.run(t, other, "sh", "-c", `umask 077 && git clone -q "$0" . && git remote remove origin && make dist`, s.repo)
		assert.Equal(t, sums, read(t, other, "dist", "SHA256SUMS"))
	})
}

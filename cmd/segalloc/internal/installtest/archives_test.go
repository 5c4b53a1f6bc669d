//go:build install

package installtest

import (
	"crypto/sha256"
	"debug/buildinfo"
	"fmt"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/cmd/segalloc/internal/version"
)

func (s site) archives(t *testing.T) {
	clone := s.clone(t)
	stale := filepath.Join(clone, "dist", "segalloc-old.tar.gz")
	write(t, stale, "")
	said := s.run(t, clone, "make", "dist")
	t.Log("\n" + said)
	assert.NoFileExists(t, stale)

	var sums, native string
	for _, platform := range []string{"darwin-amd64", "darwin-arm64", "linux-amd64", "linux-arm64"} {
		found, err := filepath.Glob(filepath.Join(clone, "dist", "segalloc-v*-"+s.commit+"-"+platform+".tar.gz"))
		require.NoError(t, err)
		require.Len(t, found, 1, platform)
		name, dir := filepath.Base(found[0]), t.TempDir()
		sums += fmt.Sprintf("%x  %s\n", sha256.Sum256([]byte(read(t, found[0]))), name)
		s.run(t, dir, "tar", "xzf", found[0])
		top := filepath.Join(dir, strings.TrimSuffix(name, ".tar.gz"))
		for _, doc := range []string{"README.md", "docs/install.md", "docs/command.md"} {
			assert.Equal(t, read(t, clone, doc), read(t, top, doc))
		}

		info, err := buildinfo.ReadFile(filepath.Join(top, "segalloc"))
		require.NoError(t, err)
		b, ours := version.Of(info), platform == runtime.GOOS+"-"+runtime.GOARCH
		assert.Equal(t, platform, b.OS+"-"+b.Arch)
		assert.Equal(t, ours && hasNVML, b.NVML, platform)
		assert.Regexp(t, regexp.QuoteMeta(name)+map[bool]string{true: `.* with NVML; needs glibc 2\.\d+`, false: ".* no NVML"}[b.NVML], said)
		if ours {
			native = top
		}
	}
	assert.Equal(t, sums, read(t, clone, "dist", "SHA256SUMS"))
	s.checkCommand(t, filepath.Join(native, "segalloc"), hasNVML)

	t.Run("completion", func(t *testing.T) { s.completion(t, native) })
	t.Run("another clone gives the same bytes", func(t *testing.T) {
		other := s.clone(t)
		s.run(t, other, "make", "dist")
		assert.Equal(t, sums, read(t, other, "dist", "SHA256SUMS"))
	})
}

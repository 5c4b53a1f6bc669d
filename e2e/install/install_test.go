package install_test

import (
	"archive/zip"
	"cmp"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

// hasNVML is whether a plain build on this machine should.
var hasNVML = runtime.GOOS == "linux"

func TestInstalling(t *testing.T) {
	for _, tool := range []string{"git", "make", "tar", "cc", cmp.Or(os.Getenv("GORELEASER"), "goreleaser")} {
		_, err := exec.LookPath(tool)
		require.NoError(t, err, "these tests need git, make, tar, a C compiler and GoReleaser 2")
	}
	s := newSite(t).with("CGO_ENABLED=1")
	t.Run("the manual's first program", s.firstProgram)
	t.Run("the module's zip", s.moduleZip)
	t.Run("go install", func(t *testing.T) { s.install(t, hasNVML) })
	t.Run("go install with no C compiler", func(t *testing.T) { s.withoutCompiler(t).install(t, false) })
	t.Run("go build in a checkout", s.build)
	t.Run("archives", s.archives)
	t.Run("adapters", s.adapters)
	t.Run("make contrib-pin", s.pin)
}

func (s site) firstProgram(t *testing.T) {
	_, program, found := strings.Cut(read(t, s.repo, "docs/getting-started.md"), "```go\npackage main\n")
	require.True(t, found)
	program, _, _ = strings.Cut(program, "```")
	dir := s.newModule(t)
	write(t, filepath.Join(dir, "main.go"), "package main\n"+program)
	s.get(t, dir, module)
	assert.Regexp(t, `^hello from (host|cuda):0 with 64 MiB cached$`, s.run(t, dir, "go", "run", "."))
	assert.Contains(t, read(t, dir, "go.mod"), s.commit)
}

func (s site) moduleZip(t *testing.T) {
	var got struct{ Zip string }
	require.NoError(t, json.Unmarshal([]byte(s.run(t, t.TempDir(), "go", "mod", "download", "-json", module+"@"+s.query)), &got))
	data := read(t, got.Zip)
	z, err := zip.NewReader(strings.NewReader(data), int64(len(data)))
	require.NoError(t, err)
	t.Logf("%v, %d files", device.Size(len(data)), len(z.File))
	assert.Less(t, device.Size(len(data)), 10*device.MiB, "every user downloads this")
	for _, f := range z.File {
		assert.NotRegexp(t, `/contrib/.*\.go$`, f.Name, "an adapter is a module of its own")
		r, err := f.Open()
		require.NoError(t, err)
		start, err := io.ReadAll(io.LimitReader(r, 4))
		require.NoError(t, err)
		assert.NotEqual(t, "\x7fELF", string(start), "%s is a binary", f.Name)
	}
}

func (s site) withoutCompiler(t *testing.T) site {
	dir := t.TempDir()
	for _, name := range []string{"go", "git"} {
		path, err := exec.LookPath(name)
		require.NoError(t, err)
		require.NoError(t, os.Symlink(path, filepath.Join(dir, name)))
	}
	return s.with("PATH="+dir, "CC=", "CGO_ENABLED=")
}

// install compiles the dependencies anew, since they are in a new place, and so it sees their warnings.
func (s site) install(t *testing.T, nvml bool) {
	bin := t.TempDir()
	out := s.with("GOBIN="+bin, "CGO_CFLAGS=").run(t, t.TempDir(), "go", "install", module+"/cmd/segalloc@"+s.query)
	for line := range strings.Lines(out) {
		require.Regexp(t, "^go: downloading ", line)
	}
	s.checkCommand(t, filepath.Join(bin, "segalloc"), nvml)
}

func (s site) build(t *testing.T) {
	command := filepath.Join(t.TempDir(), "segalloc")
	s.run(t, s.repo, "go", "build", "-trimpath", "-o", command, "./cmd/segalloc")
	s.checkCommand(t, command, hasNVML)
}

// checkCommand runs an installed command in an empty directory.
func (s site) checkCommand(t *testing.T, command string, nvml bool) {
	dir := t.TempDir()
	type build struct {
		Version, Commit, Go, OS, Arch string
		Modified, NVML                bool
	}
	var b build
	require.NoError(t, json.Unmarshal([]byte(s.run(t, dir, command, "version", "--json")), &b))
	assert.Regexp(t, `^v\d.*-`+s.commit+"$", b.Version)
	assert.Equal(t, build{Version: b.Version, Commit: s.commit, Go: runtime.Version(), OS: runtime.GOOS, Arch: runtime.GOARCH, NVML: nvml}, b)
	assert.Contains(t, s.run(t, dir, command, "--version"), "commit    "+s.commit+"\n")

	replayed := s.run(t, dir, command, "replay")
	assert.Contains(t, replayed, "46391 operations")
	assert.Contains(t, replayed, "less than recorded")
}

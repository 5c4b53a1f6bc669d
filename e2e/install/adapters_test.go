package install_test

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// adapterNames lists the Go modules under contrib.
func adapterNames(t *testing.T, repo string) (names []string) {
	mods, err := filepath.Glob(filepath.Join(repo, "contrib", "*", "go.mod"))
	require.NoError(t, err)
	for _, mod := range mods {
		names = append(names, filepath.Base(filepath.Dir(mod)))
	}
	return names
}

// adapters gets each into a user's module. There its replace directives are ignored, and so it is built
// with the commit of the root that it requires.
func (s site) adapters(t *testing.T) {
	for _, name := range adapterNames(t, s.repo) {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if t.Failed() {
					t.Log("If it requires a commit that is too old, or that a rebase has replaced, run make contrib-pin.")
				}
			}()
			s := s
			if name == "gomlx" {
				s = s.with("GOTOOLCHAIN=" + cmp.Or(os.Getenv("GOMLX_TOOLCHAIN"), "go1.27.3"))
			}
			dir, all := s.newModule(t), module+"/contrib/"+name+"/..."
			s.get(t, dir, all)
			assert.Contains(t, s.run(t, dir, "go", "list", "-deps", all), module+"/alloc\n")
			// A user may have a newer root than the adapter requires, and only its exported API is sure to be there.
			assert.NotContains(t, s.run(t, dir, "go", "list", "-f", "{{.Imports}}", all), module+"/internal/")
			if name == "cu" {
				sdk := os.Getenv("CUDA_SDK")
				if sdk == "" {
					t.Skip("it resolves; to build it too, set CUDA_SDK")
				}
				s = s.with("CGO_CFLAGS=-O2 -w -I"+sdk+"/include", "CGO_LDFLAGS=-L"+sdk+"/lib/stubs")
			}
			// With -trimpath, the build cache serves dependencies wherever they are.
			s.run(t, dir, "go", "build", "-trimpath", all)
			if name == "gomlx" { // A user starts from a copy of the example.
				write(t, filepath.Join(dir, "main.go"), read(t, s.repo, "contrib", name, "example", "main.go"))
				s.run(t, dir, "go", "build", "-trimpath", "-o", "example", ".")
				assert.Contains(t, s.run(t, dir, "./example", "-help"), "-steps")
			}
			if name == "gorgonia" { // the one whose example needs no GPU
				assert.Contains(t, s.run(t, dir, "go", "run", "-trimpath", module+"/contrib/gorgonia/example"), "loss")
			}
		})
	}
}

// pin checks that the target writes a version that Go takes for this commit.
func (s site) pin(t *testing.T) {
	clone := s.clone(t)
	s.run(t, clone, "make", "contrib-pin")
	for _, name := range adapterNames(t, clone) {
		required := regexp.MustCompile(`v\S*` + s.commit).FindString(read(t, clone, "contrib", name, "go.mod"))
		require.NotEmpty(t, required, name)
		assert.Equal(t, module+" "+required, s.run(t, t.TempDir(), "go", "list", "-m", module+"@"+required))
	}
}

func (s site) clone(t *testing.T) string {
	dir := t.TempDir()
	s.run(t, dir, "git", "clone", "-q", "https://"+module, ".")
	return dir
}

package segalloc_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/segalloc/segalloc"

// goList returns the lines that go list prints, with this module's name shortened to a dot.
func goList(t *testing.T, cgo string, args ...string) []string {
	// To read the folders ties go test's cached result to the files in them.
	require.NoError(t, filepath.WalkDir(".", func(name string, _ fs.DirEntry, err error) error {
		if name == ".git" || name == "contrib" || name == "e2e" {
			return fs.SkipDir
		}
		return err
	}))
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
	out, err := cmd.Output()
	require.NoError(t, err)
	return strings.FieldsFunc(strings.ReplaceAll(string(out), module, "."), func(r rune) bool { return r == '\n' })
}

func TestThePartsOfTheAllocatorDoNotImportIt(t *testing.T) {
	lines := goList(t, "1", "-test", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./alloc/internal/...")
	require.NotEmpty(t, lines)
	for _, line := range lines {
		names := strings.Fields(line)
		assert.NotContains(t, names[1:], "./alloc", "imported by %s", names[0])
	}
}

func TestImportsRunOneWay(t *testing.T) {
	// The first pattern that matches a package says which exported ones it may reach, also by way of internal ones.
	const belowAlloc = `device trace snapshot`
	rules := []struct{ packages, reach string }{
		{`device`, ``},
		{`device/.*|trace`, `device`},
		{`snapshot`, `device trace`},
		{`snapshot/(snapfile|pprof|perfetto)|alloc`, belowAlloc},
		{`snapshot/.*`, belowAlloc + ` alloc device/sim snapshot/analysis snapshot/snapfile`},
		{`hooks|streamalloc|ipc`, belowAlloc + ` alloc`},
		{`comm/(flight|overlap)`, `device trace`},
		{`comm/local`, belowAlloc + ` alloc hooks comm comm/flight comm/overlap device/host`},
		{`comm/(nccl|onemachine)`, belowAlloc + ` alloc hooks comm comm/flight comm/overlap comm/job`},
		{`comm(/.*)?`, belowAlloc + ` alloc hooks comm comm/flight comm/overlap`},
		{`\.`, belowAlloc + ` alloc hooks device/cuda device/host device/sim`},
		{`(bench|cmd|examples)/.*`, `*`},
	}
	private := func(name string) bool { return strings.Contains(name, "/internal/") }
	lines := goList(t, "1", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...")
	require.NotEmpty(t, lines)
	for _, line := range lines {
		names := strings.Fields(line)
		if private(names[0]) {
			continue
		}
		name := path.Clean(names[0])
		i := slices.IndexFunc(rules, func(r struct{ packages, reach string }) bool {
			return regexp.MustCompile(`^(` + r.packages + `)$`).MatchString(name)
		})
		require.NotEqual(t, -1, i, "%s has no place in the layout", name)
		for _, reached := range names[1:] {
			if strings.HasPrefix(reached, ".") && !private(reached) && rules[i].reach != "*" {
				assert.Contains(t, strings.Fields(rules[i].reach), path.Clean(reached), "imported by %s", name)
			}
		}
	}
}

func TestTheCoreNeedsThreeModulesAndNoCgo(t *testing.T) {
	modules := goList(t, "0", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", ".", "./alloc", "./hooks", "./comm/nccl", "./device/cuda")
	slices.Sort(modules)
	assert.Equal(t, []string{"github.com/ebitengine/purego", "github.com/google/btree", "golang.org/x/sys"}, slices.Compact(modules))
}

func TestOnlyTheCommandHasCgoOfItsOwn(t *testing.T) {
	assert.Subset(t, []string{"./cmd/segalloc"}, goList(t, "1", "-f", "{{if .CgoFiles}}{{.ImportPath}}{{end}}", "./..."))
}

func TestTheRootPackageLeavesHTTPOut(t *testing.T) {
	assert.NotContains(t, goList(t, "1", "-deps", "."), "net/http")
}

// The allocator reads its settings from the environment, and the launcher passes the environment on.
func TestTestsAreKeptFromTheUsersEnvironment(t *testing.T) {
	binaries := 0
	for _, line := range goList(t, "1", "-test", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...") {
		names := strings.Fields(line)
		if strings.HasSuffix(names[0], ".test") && (slices.Contains(names, "./alloc") || slices.Contains(names, "./internal/launch")) {
			binaries++
			assert.True(t, slices.Contains(names, "./internal/testenv"), "%s needs a TestMain that calls testenv.Main", names[0])
		}
	}
	assert.Positive(t, binaries)
}

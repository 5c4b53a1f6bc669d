package installtest

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	module   = "github.com/segalloc/segalloc"
	checkout = "../../../.."
)

type goMod struct {
	Module           struct{ Path string }
	Require          []struct{ Path, Version string }
	Replace, Exclude []json.RawMessage
}

func readGoMod(t *testing.T, dir string) (mod goMod) {
	out, err := exec.CommandContext(t.Context(), "go", "mod", "edit", "-json", filepath.Join(dir, "go.mod")).Output()
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(out, &mod))
	return mod
}

func TestTheRootModuleHasNothingThatGoInstallRefuses(t *testing.T) {
	mod := readGoMod(t, checkout)
	assert.Equal(t, module, mod.Module.Path)
	assert.Empty(t, mod.Replace)
	assert.Empty(t, mod.Exclude)
}

// source is what pkg.go.dev would show of a directory.
type source struct {
	name, doc string
	examples  int
}

// packages reads those of every module in the repository, under any build tags, by directory.
func packages(t *testing.T) map[string]source {
	found := map[string]source{}
	require.NoError(t, filepath.WalkDir(checkout, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == checkout {
			return err
		}
		if entry.IsDir() && (entry.Name() == "testdata" || strings.HasPrefix(entry.Name(), ".")) {
			return fs.SkipDir
		}
		if filepath.Ext(path) != ".go" {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments|parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		dir := strings.TrimPrefix(filepath.Dir(path), checkout) + "/"
		s := found[dir]
		if !strings.HasSuffix(path, "_test.go") {
			s.name, s.doc = file.Name.Name, s.doc+file.Doc.Text()
		}
		for _, decl := range file.Decls {
			if f, ok := decl.(*ast.FuncDecl); ok && strings.HasPrefix(f.Name.Name, "Example") {
				s.examples++
			}
		}
		found[dir] = s
		return nil
	}))
	require.Contains(t, found, "/alloc/")
	return found
}

func TestEveryPackageIsDocumented(t *testing.T) {
	for dir, s := range packages(t) {
		switch s.name {
		case "": // tests alone
		case "main":
			assert.NotEmpty(t, s.doc, "%s has no doc comment", dir)
		default:
			assert.Regexp(t, "^Package "+s.name+" ", s.doc, "the doc comment of %s", dir)
			if !strings.Contains(dir, "/internal/") {
				assert.Positive(t, s.examples, "%s has no Example", dir)
			}
		}
	}
}

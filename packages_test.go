package segalloc_test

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

func TestTheRootModuleHasNothingThatGoInstallRefuses(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "mod", "edit", "-json").Output()
	require.NoError(t, err)
	var mod struct {
		Module           struct{ Path string }
		Replace, Exclude []json.RawMessage
	}
	require.NoError(t, json.Unmarshal(out, &mod))
	assert.Equal(t, module, mod.Module.Path)
	assert.Empty(t, mod.Replace)
	assert.Empty(t, mod.Exclude)
}

// packageDocs is what pkg.go.dev would show of a directory.
type packageDocs struct {
	name, doc string
	examples  int
}

// readPackageDocs reads the packages of every module in the repository, under any build tags, by directory.
func readPackageDocs(t *testing.T) map[string]packageDocs {
	found := map[string]packageDocs{}
	require.NoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == "." {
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
		dir := "/" + filepath.Dir(path) + "/"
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
	for dir, s := range readPackageDocs(t) {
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

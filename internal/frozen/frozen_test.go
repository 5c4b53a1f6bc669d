package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// without returns the lines of a that b lacks.
func without(a, b []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(a), func(line string) bool { return slices.Contains(b, line) }), "\n")
}

func TestTheAPIIsAsListed(t *testing.T) {
	file, err := os.ReadFile("api.txt")
	require.NoError(t, err)
	promised := strings.Split(strings.TrimSpace(string(file)), "\n")
	now, err := list(t.Context())
	require.NoError(t, err)

	if broken := without(promised, now); broken != "" {
		t.Fatalf("These are frozen, and have gone or changed. Put them back, and add a new name or an optional interface instead:\n%s", broken)
	}
	if added := without(now, promised); added != "" {
		t.Errorf("These are new. If they are to stay for good, run `go run ./internal/frozen > internal/frozen/api.txt`:\n%s", added)
	}
	for _, line := range now {
		assert.NotContains(t, line, "/internal/", "users cannot name this type")
	}
}

func TestJSONFields(t *testing.T) {
	type inner struct {
		When  time.Time      `json:"when"`
		Sizes map[string]int `json:"sizes,omitempty"`
	}
	type outer struct {
		*inner
		List []struct{ OK bool } `json:"list"`
		Left int                 `json:"-"`
		_    int
	}
	assert.Equal(t, []string{".when string", ".sizes.* number", ".list[].OK bool"}, jsonFields("", reflect.TypeFor[*outer]()))
}

func linesOf(t *testing.T, source string) []string {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "", "package p\n"+source, 0)
	require.NoError(t, err)
	pkg, err := new(types.Config).Check(module+"/p", files, []*ast.File{file}, nil)
	require.NoError(t, err)
	return declarations(pkg)
}

func TestWhatBreaksUsersChangesALine(t *testing.T) {
	for _, c := range []struct {
		before, after string
		breaks        bool
	}{
		{"func F() {}", "", true},
		{"func F(int) {}", "func F(int, ...int) {}", true},
		{"func F(f func(a int)) (n int) { return }", "func F(func(int)) int { return 0 }", false},
		{"const C = 1", "const C = 2", true},
		{"var V error", "var V any", true},
		{"type I interface{ A() }", "type I interface{ A(); B() }", true},
		{"type J interface{}; type I interface{ A(); B() }", "type J interface{}; type I interface{ J; B(); A() }", false},
		{"type S struct{ A int }", "type S struct{ B, A int; c bool }; func (S) M() {}", false},
		{"type S struct{ A int }", "type S struct{ A int; B []int }", true},
		{"type S struct{ A int `json:\"a\"` }", "type S struct{ A int `json:\"b\"` }", true},
		{"type S struct{ *s }; type s struct{ A int }", "type S struct{ *s }; type s struct{}", true},
		{"type S int; func (S) M() {}", "type S int; func (*S) M() {}", true},
		{"type S[T ~int] struct{}", "type S[T ~int64] struct{}", true},
		{"type O func(*a); type a int", "type O func(*b); type b int", false},
	} {
		broken := without(linesOf(t, c.before), linesOf(t, c.after))
		assert.Equal(t, c.breaks, broken != "", "%s\nto %s\n%s", c.before, c.after, broken)
	}
}

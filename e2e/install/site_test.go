package install_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const (
	module   = "github.com/segalloc/segalloc"
	checkout = "../.."
)

// site is a user's machine, on which the module's URL leads to a local repository.
type site struct {
	env    []string
	repo   string // the checkout's files, committed; and its history, if it has any
	commit string // the newest there, in 12 digits
	query  string // what to put after the @ to get that commit
}

func newSite(t *testing.T) site {
	dir := t.TempDir()
	s := site{repo: filepath.Join(dir, "segalloc"), query: "latest"}
	config := filepath.Join(dir, "gitconfig")
	write(t, config, fmt.Sprintf("[url %q]\ninsteadOf = https://%s\n[user]\nname = test\nemail = test@localhost\n[safe]\ndirectory = *\n", "file://"+s.repo, module))

	// The module cache is our own, so that the shared one never holds these commits. That one serves the dependencies
	// that it has, and the proxy serves the rest.
	proxies := slices.DeleteFunc(strings.FieldsFunc(s.run(t, dir, "go", "env", "GOPROXY"), func(r rune) bool { return r == ',' || r == '|' }),
		func(proxy string) bool { return proxy == "direct" })
	proxies = slices.Insert(proxies, 0, "file://"+s.run(t, dir, "go", "env", "GOMODCACHE")+"/cache/download")
	s = s.with(
		"GIT_CONFIG_GLOBAL="+config, "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file",
		"GOPRIVATE="+filepath.Dir(module), "GONOPROXY="+filepath.Dir(module), "GONOSUMDB="+filepath.Dir(module),
		"GOPROXY="+strings.Join(proxies, ","), "GOMODCACHE="+filepath.Join(dir, "modules"), "GOFLAGS=-modcacherw", "GOWORK=off",
	)
	s.publish(t)
	return s
}

// publish makes the repository. It takes the files as they are, so that changes can be tested before they are committed.
func (s *site) publish(t *testing.T) {
	from, err := filepath.Abs(checkout)
	require.NoError(t, err)
	s.run(t, filepath.Dir(s.repo), "git", "init", "-q", "-b", "main", s.repo)
	git := func(args ...string) string { return s.run(t, s.repo, "git", args...) }
	history := s.hasHistory(t, from)
	if history {
		git("fetch", "-q", from, "HEAD", "--tags")
		git("reset", "-q", "FETCH_HEAD")
	}
	git("--work-tree", from, "add", "-A")
	git("commit", "-q", "--allow-empty", "-m", "The files under test")
	git("reset", "-q", "--hard")
	if !history {
		t.Log("The checkout has no history, so the commits that the adapters require go untested: they get this one.")
		s.run(t, s.repo, "make", "contrib-pin")
		git("commit", "-q", "--allow-empty", "-am", "Pin the adapters")
	}
	s.commit = git("rev-parse", "HEAD")[:12]
	if git("tag") != "" {
		s.query = "main" // the latest would be a release
	}
}

// hasHistory is false for a shallow clone, a lone commit, and files without git.
func (s site) hasHistory(t *testing.T, dir string) bool {
	out, err := s.command(t, dir, "git", "rev-parse", "--show-prefix", "--is-shallow-repository", "HEAD~").Output()
	return err == nil && strings.HasPrefix(string(out), "\nfalse\n")
}

func (s site) with(env ...string) site {
	s.env = slices.Concat(s.env, env)
	return s
}

func (s site) command(t *testing.T, dir, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), s.env...)
	return cmd
}

// run returns all that a command printed. It must succeed.
func (s site) run(t *testing.T, dir, name string, args ...string) string {
	t.Helper()
	out, err := s.command(t, dir, name, args...).CombinedOutput()
	require.NoError(t, err, "%s %s:\n%s", name, strings.Join(args, " "), out)
	return strings.TrimSpace(string(out))
}

// newModule returns the directory of a user's empty module.
func (s site) newModule(t *testing.T) string {
	dir := t.TempDir()
	s.run(t, dir, "go", "mod", "init", "user")
	return dir
}

// get is go get, and checks that git alone was asked about the module.
func (s site) get(t *testing.T, dir, pattern string) {
	t.Helper()
	out := s.run(t, dir, "go", "get", "-x", pattern+"@"+s.query)
	require.NotRegexp(t, `(?m)^# get http.*`+filepath.Dir(module), out)
}

func write(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
}

func read(t *testing.T, path ...string) string {
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(data)
}

// Package testenv keeps tests apart from the settings and the files of the user who runs them.
//
// Each package whose tests link the allocator or the launcher calls [Main] as its TestMain.
// A test in the root package checks that none has been left out.
package testenv

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// isolatedVariable is set once the environment is clean. A test binary that finds it set is the child
// of a test, and keeps what that test gave it.
const isolatedVariable = "SEGALLOC_TEST_ISOLATED"

// userSettings matches the names of the variables that segalloc reads, or a library or a program that its tests run.
var userSettings = regexp.MustCompile(`^(` +
	`(SEGALLOC|NCCL|PYTORCH|TORCH|GOMLX|PYTHON|GIT|XDG)_?.*|` +
	`(SLURM|OMPI|PMIX?|MASTER|LOCAL|GROUP)_.*|RANK|WORLD_SIZE|` +
	`MAKE.*|TERM|COLUMNS|NO_COLOR|HTTP_PROXY|http_proxy` +
	`)$`)

// toolVariables lists the variables that are kept, because they tell tests where a tool is.
var toolVariables = []string{"SEGALLOC_CHROMIUM", "SEGALLOC_SHELLS", "SEGALLOC_TEST_PJRT", "GOMLX_TOOLCHAIN"}

// Main runs a package's tests without the user's settings, in UTC, and with an empty home directory
// and an empty temporary directory. It removes both directories afterwards.
func Main(m *testing.M) { Run(func() { m.Run() }) }

// Run is [Main] for a TestMain that has more to do. The function tests calls m.Run, and must not exit.
func Run(tests func()) {
	if os.Getenv(isolatedVariable) != "" {
		tests()
		return
	}
	// The name is short because the path of a Unix socket in this directory may have only about 100 bytes.
	dir, err := os.MkdirTemp("", "sa")
	if err != nil {
		log.Fatal(err)
	}
	if err = isolate(dir); err == nil {
		tests()
	}
	if err = errors.Join(err, os.RemoveAll(dir)); err != nil {
		log.Fatal(err)
	}
}

func isolate(dir string) error {
	home := filepath.Join(dir, "home")
	errs := []error{os.Mkdir(home, 0o700), keepGoDirectories()}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if userSettings.MatchString(name) && !slices.Contains(toolVariables, name) {
			errs = append(errs, os.Unsetenv(name))
		}
	}
	for name, value := range map[string]string{"HOME": home, "TMPDIR": dir, "TZ": "UTC", isolatedVariable: "1"} {
		errs = append(errs, os.Setenv(name, value))
	}
	return errors.Join(errs...)
}

// keepGoDirectories names the go command's caches and settings in the environment. It finds them from the
// home directory otherwise, and so a test that runs it would download and compile everything again.
func keepGoDirectories() error {
	names := []string{"GOCACHE", "GOENV", "GOMODCACHE", "GOPATH"}
	cmd := exec.Command("go", append([]string{"env"}, names...)...)
	cmd.Env = append(os.Environ(), "GOTOOLCHAIN=local") // Any release gives the same answer, so none is downloaded.
	out, err := cmd.Output()
	if errors.Is(err, exec.ErrNotFound) {
		return nil // The test binary was built on another machine.
	} else if err != nil {
		return err
	}
	for i, value := range strings.Split(string(out), "\n")[:len(names)] {
		err = errors.Join(err, os.Setenv(names[i], value))
	}
	return err
}

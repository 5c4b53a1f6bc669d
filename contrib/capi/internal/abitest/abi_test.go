package abitest

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/testenv"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

const (
	module  = "../.."
	header  = module + "/include/segalloc.h"
	library = "/lib/libsegalloc.so"
)

var (
	strict = []string{"-O1", "-Wall", "-Wextra", "-Werror", "-pedantic"}
	prefix string // where the library is installed
	rustc  string // This is the path of the Rust compiler, or empty if there is none.
)

func TestMain(m *testing.M) {
	// rustup looks for its compilers in the home directory, which testenv replaces, so the compiler is found first.
	if root, err := exec.Command("rustc", "--print", "sysroot").Output(); err == nil {
		rustc = filepath.Join(strings.TrimSpace(string(root)), "bin", "rustc")
	}
	testenv.Run(func() {
		prefix = filepath.Join(os.TempDir(), "prefix")
		if err := install(prefix); err != nil {
			panic(err)
		}
		m.Run()
	})
}

func install(dir string, variables ...string) error {
	args := append([]string{"-C", module, "install", "PREFIX=" + dir, "DESTDIR=", "LIBRARY=" + dir + "/build/libsegalloc.so"}, variables...)
	if output, err := exec.Command("make", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("make: %w\n%s", err, output)
	}
	return nil
}

// run returns the output of a command that must succeed.
func run(t *testing.T, dir string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.WaitDelay = dir, time.Second
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v\n%s", args, output)
	return string(output)
}

func linkTo(dir string) []string {
	return []string{"-L" + dir + "/lib", "-lsegalloc", "-Wl,-rpath," + dir + "/lib"}
}

// compile returns the path of a program.
func compile(t *testing.T, source string, link []string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "program")
	run(t, ".", slices.Concat([]string{"cc", "-std=c99", "-pthread", "-I" + prefix + "/include", "-o", program, source}, strict, link)...)
	return program
}

func TestFromC(t *testing.T) {
	for _, name := range []string{"memory", "pages", "later", "batches", "stats", "input", "threads", "slack", "fork", "pools", "visit", "stacks"} {
		t.Run(name, func(t *testing.T) {
			assert.Empty(t, run(t, t.TempDir(), compile(t, "testdata/"+name+".c", append(linkTo(prefix), "-ldl"))))
		})
	}
}

func TestTheEnvironmentIsReadAtEachOpen(t *testing.T) {
	assert.Empty(t, run(t, t.TempDir(), "env", "SEGALLOC_CONF=limit:2MiB", compile(t, "testdata/environment.c", linkTo(prefix))))
}

func TestLoadingLate(t *testing.T) {
	assert.Empty(t, run(t, ".", compile(t, "testdata/unload.c", []string{"-ldl"}), prefix+library))
}

func TestNoPanicCrosses(t *testing.T) {
	broken := t.TempDir()
	require.NoError(t, install(broken, "TAGS=sabotage"))
	assert.Empty(t, run(t, t.TempDir(), compile(t, "testdata/panic.c", linkTo(broken))))
}

func TestGoReadsADump(t *testing.T) {
	dir, starts := t.TempDir(), map[string]string{"a.pickle": "\x80", "b.json": "{", "c.json.gz": "\x1f\x8b"}
	run(t, dir, compile(t, "testdata/dump.c", linkTo(prefix)), "a.pickle", "b.json", "c.json.gz")
	for name, start := range starts {
		path := filepath.Join(dir, name)
		assert.True(t, strings.HasPrefix(read(t, path), start), name)
		snap, err := snapfile.ReadFile(path)
		require.NoError(t, err)
		live := map[int]device.Size{}
		for _, seg := range snap.Segments {
			for _, b := range seg.Blocks {
				if b.State == snapshot.Allocated {
					live[seg.Device] += b.Requested
				}
			}
		}
		assert.Equal(t, map[int]device.Size{0: 1000, 1: 2000}, live)
		require.Len(t, snap.Traces, 1)
		assert.Equal(t, 1, snap.Traces[0].Device)
		assert.Len(t, snap.Traces[0].Events, 2)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(data)
}

// find returns the first group of each match.
func find(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func declared(t *testing.T) []string {
	names := find(`(?m)^\w[\w *]+[ *](segalloc_\w+)\(`, read(t, header))
	require.Contains(t, names, "segalloc_alloc")
	return names
}

func TestTheHeaderListsWhatIsExported(t *testing.T) {
	file, err := elf.Open(prefix + library)
	require.NoError(t, err)
	symbols, err := file.DynamicSymbols()
	require.NoError(t, errors.Join(err, file.Close()))
	var exported []string
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && elf.ST_BIND(s.Info) != elf.STB_LOCAL {
			exported = append(exported, s.Name)
		}
	}
	assert.ElementsMatch(t, declared(t), exported)
}

// The programs that check the fork guard and the handle make the calls in calls.h.
func TestEveryCallMeetsTheGuards(t *testing.T) {
	called := find(`CALL\((segalloc_\w+)\(`, read(t, "testdata/calls.h"))
	assert.ElementsMatch(t, declared(t), append(called, "segalloc_open", "segalloc_free_later", "segalloc_nccl_get_async_error", "segalloc_last_error"))
}

func TestEveryExportStopsPanics(t *testing.T) {
	files, err := filepath.Glob(module + "/*.go")
	require.NoError(t, err)
	var guarded []string
	for _, path := range files {
		guarded = append(guarded, find(`(?m)^func (go\w+)\(.*\n\treturn (?:with|withPool|enter)\(`, read(t, path))...)
	}
	require.Contains(t, guarded, "goAlloc")
	entered := find(`\b(go[A-Z]\w+)\(`, read(t, module+"/entry.c")+read(t, module+"/later.c"))
	assert.ElementsMatch(t, slices.Compact(slices.Sorted(slices.Values(entered))), guarded)
}

func TestTheHeaderStandsAlone(t *testing.T) {
	source := filepath.Join(t.TempDir(), "main")
	require.NoError(t, os.WriteFile(source, []byte("#include <segalloc.h>\n#include <segalloc.h>\nint main(void) { return *segalloc_last_error(); }\n"), 0o600))
	for _, compiler := range [][]string{{"cc", "-xc", "-std=c99"}, {"c++", "-xc++", "-std=c++11"}, {"c++", "-xc++", "-std=c++20"}} {
		run(t, ".", slices.Concat(compiler, strict, []string{"-I" + prefix + "/include", "-o", source + ".out", source}, linkTo(prefix))...)
		assert.Empty(t, run(t, ".", source+".out"))
	}
}

func TestProgramsAskForAVersionOfTheLibrary(t *testing.T) {
	file, err := elf.Open(compile(t, module+"/example/main.c", linkTo(prefix)))
	require.NoError(t, err)
	needed, err := file.ImportedLibraries()
	require.NoError(t, errors.Join(err, file.Close()))
	assert.Contains(t, needed, "libsegalloc.so.1")
	assert.FileExists(t, prefix+"/build/libsegalloc.so.1", "for programs that run from the build folder")
}

func TestAStreamAndACommunicatorCannotBeSwapped(t *testing.T) {
	const declarations = `#include <segalloc.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct ncclComm *ncclComm_t;
int use(segalloc_allocator a, ncclComm_t comm, cudaStream_t stream) { return segalloc_nccl_use(a, %s); }
`
	for _, compiler := range [][]string{{"cc", "-xc", "-std=c99"}, {"c++", "-xc++", "-std=c++11"}} {
		for arguments, compiles := range map[string]bool{"comm, 0, stream": true, "comm, 0, NULL": true, "stream, 0, stream": false, "comm, 0, comm": false} {
			cmd := exec.CommandContext(t.Context(), compiler[0], slices.Concat(compiler[1:], []string{"-Werror", "-fsyntax-only", "-I" + prefix + "/include", "-"})...)
			cmd.Stdin = strings.NewReader(fmt.Sprintf(declarations, arguments))
			output, err := cmd.CombinedOutput()
			assert.Equal(t, compiles, err == nil, "%s with %s\n%s", compiler[0], arguments, output)
		}
	}
}

package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/flight/torchdump"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// dumpFile is a file to read, and what came of it.
type dumpFile struct {
	path  string
	named bool // on the command line, not found in a directory
	dump  anyDump
	err   error
}

// anyDump is one of segalloc's dumps, or one of PyTorch's.
type anyDump struct {
	own   *flight.Dump
	torch *torchdump.File
}

// readDumps fails on a bad file that args names. One in a directory only gets a note.
func readDumps(ctx context.Context, args []string, stdin io.Reader) (dumps []*flight.Dump, notes []string, err error) {
	files, err := listDumps(args)
	if err != nil {
		return nil, nil, err
	}
	var wg sync.WaitGroup
	workers := min(runtime.GOMAXPROCS(0), 16)
	for first := range workers {
		wg.Go(func() {
			for i := first; i < len(files) && ctx.Err() == nil; i += workers {
				files[i].dump, files[i].err = readInput(stdin, files[i].path, func(in io.Reader, _ int64) (anyDump, error) {
					return readDump(in, inputName(files[i].path))
				})
			}
		})
	}
	wg.Wait()
	if ctx.Err() != nil {
		return nil, nil, ctx.Err()
	}
	var torchFiles []*torchdump.File
	for _, f := range files {
		switch {
		case f.named && len(files) > 1 && (errors.Is(f.err, flight.ErrDamaged) || errors.Is(f.err, flight.ErrNotDump)):
			return nil, nil, fmt.Errorf("%w; to go on without it, leave it out, or give its directory", f.err)
		case f.err != nil && f.named:
			return nil, nil, f.err
		case f.err != nil:
			notes = append(notes, "passed over "+textfmt.Printable(f.err.Error()))
		case f.dump.own != nil:
			dumps = append(dumps, f.dump.own)
		default:
			torchFiles = append(torchFiles, f.dump.torch)
		}
	}
	if len(dumps)+len(torchFiles) == 0 {
		return nil, nil, fmt.Errorf("no file is a dump that can be read: %w", files[0].err)
	}
	converted, torchNotes, err := torchdump.Convert(torchFiles...)
	return append(dumps, converted...), append(notes, torchNotes...), err
}

// readDump tries segalloc's format, and then PyTorch's, whose files may be larger.
func readDump(in io.Reader, name string) (anyDump, error) {
	var seen bytes.Buffer
	own, ownErr := flight.Read(io.TeeReader(in, &seen))
	if ownErr == nil || bytes.Contains(seen.Bytes(), []byte(`"segalloc_flight"`)) {
		return anyDump{own: own}, ownErr
	}
	torch, err := torchdump.Read(io.MultiReader(&seen, in), name)
	return anyDump{torch: torch}, err
}

// dumpName matches the names that dumps have. PyTorch's own end in the rank.
var dumpName = regexp.MustCompile(`(?i)([0-9]|\.(json|pickle|pkl))(\.gz)?$`)

// listDumps returns each path once, and at least one.
func listDumps(args []string) (files []dumpFile, err error) {
	index := map[string]int{}
	add := func(path string, named bool) {
		if _, seen := index[path]; !seen {
			index[path] = len(files)
			files = append(files, dumpFile{path: path})
		}
		files[index[path]].named = files[index[path]].named || named
	}
	for _, arg := range args {
		if info, err := os.Stat(arg); arg == standard || err != nil || !info.IsDir() {
			add(arg, true)
			continue
		}
		paths, err := dumpsIn(arg, true)
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			add(path, false)
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("there is no dump in %s: no file's name ends in a rank, .json, .pickle or .pkl", strings.Join(args, " or "))
	}
	return files, nil
}

// dumpsIn returns the files of a directory that are named like dumps. If it has none,
// and descend is set, it returns those of its subdirectories, such as one for each machine.
func dumpsIn(dir string, descend bool) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if e.Type()&^os.ModeSymlink == 0 && dumpName.MatchString(e.Name()) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	if len(paths) > 0 || !descend {
		return paths, nil
	}
	for _, e := range entries {
		if e.IsDir() {
			below, err := dumpsIn(filepath.Join(dir, e.Name()), false)
			if err != nil {
				return nil, err
			}
			paths = append(paths, below...)
		}
	}
	return paths, nil
}

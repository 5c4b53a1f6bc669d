package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/words"
)

// dumpFile is a file to read, and what came of it.
type dumpFile struct {
	path  string
	named bool // on the command line, not found in a directory
	dump  *flight.Dump
	err   error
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
				files[i].dump, files[i].err = readInput(stdin, files[i].path, func(in io.Reader, _ int64) (*flight.Dump, error) {
					return flight.Read(in)
				})
			}
		})
	}
	wg.Wait()
	if ctx.Err() != nil {
		return nil, nil, ctx.Err()
	}
	for _, f := range files {
		switch {
		case f.err == nil:
			dumps = append(dumps, f.dump)
		case f.named:
			return nil, nil, f.err
		default:
			notes = append(notes, "passed over "+words.Printable(f.err.Error()))
		}
	}
	if len(dumps) == 0 {
		return nil, nil, fmt.Errorf("no file is a dump that can be read: %w", files[0].err)
	}
	return dumps, notes, nil
}

// listDumps returns each path once, and at least one.
func listDumps(args []string) (files []dumpFile, err error) {
	index := map[string]int{}
	add := func(path string, named bool) {
		if _, seen := index[path]; !seen {
			index[path], files = len(files), append(files, dumpFile{path: path})
		}
		files[index[path]].named = files[index[path]].named || named
	}
	for _, arg := range args {
		if info, err := os.Stat(arg); arg == standard || err != nil || !info.IsDir() {
			add(arg, true)
			continue
		}
		entries, err := os.ReadDir(arg)
		if err != nil {
			return nil, err
		}
		entries = slices.DeleteFunc(entries, func(e os.DirEntry) bool {
			return e.Type()&^os.ModeSymlink != 0 || !strings.EqualFold(filepath.Ext(e.Name()), ".json")
		})
		for _, e := range entries {
			add(filepath.Join(arg, e.Name()), false)
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("there is no *.json file in %s", strings.Join(args, " or "))
	}
	return files, nil
}

package rankfiles

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// standardInput is the argument that is no path.
const standardInput = "-"

// Several reports whether the arguments ask for a report on a job, and not on one file.
func Several(args []string) bool { return len(args) != 1 || isFolder(args[0]) }

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return path != standardInput && err == nil && info.IsDir()
}

// candidate is a file that may be a snapshot.
type candidate struct {
	path  string
	named bool  // It is an argument, and was not found in a folder.
	err   error // It is known not to be worth opening.
}

var errNotRegular = errors.New("it is not a plain file, or a link to one")

// list returns the files that the arguments name, and those in their folders at any depth. A file that
// has several paths is listed once.
func list(args []string) []candidate {
	var all []candidate
	placeOf := map[string]int{}
	add := func(c candidate) {
		identity := realPath(c.path)
		if i, seen := placeOf[identity]; seen {
			all[i].named = all[i].named || c.named
			return
		}
		placeOf[identity] = len(all)
		all = append(all, c)
	}
	for _, arg := range args {
		if isFolder(arg) {
			walk(arg, add)
		} else {
			add(candidate{path: arg, named: true})
		}
	}
	return all
}

func realPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		path = resolved
	}
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	return path
}

// walk leaves out hidden files and folders, which include the drafts of dumps that are being written.
// It does not follow a link to a folder, since one such as "latest" repeats its neighbour.
func walk(folder string, add func(candidate)) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		add(candidate{path: folder, named: true, err: err}) // It may hold ranks, so it is never passed over.
	}
	for _, e := range entries {
		path := filepath.Join(folder, e.Name())
		switch {
		case strings.HasPrefix(e.Name(), "."):
		case e.IsDir():
			walk(path, add)
		case isSpecial(path):
			add(candidate{path: path, err: &fs.PathError{Op: "open", Path: path, Err: errNotRegular}})
		default:
			add(candidate{path: path})
		}
	}
}

// isSpecial is true of a pipe, for example, on which a read would wait for ever.
func isSpecial(path string) bool {
	info, err := os.Stat(path)
	return err == nil && !info.Mode().IsRegular()
}

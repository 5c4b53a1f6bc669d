// Package dumpdir bounds the number of automatic dumps in a directory that many processes and machines may share.
//
// One failure of a large job writes thousands of dumps, which are of use only together, and a program that keeps
// crashing writes a few at a time for ever. So the bound is on failures and not on files. Each dump has a
// source, such as a communicator. The sources of one failure all exist when the first of them dumps,
// whereas a retry or a restart makes new ones afterwards. That tells the failures apart.
//
// The writers do not talk to each other. All that they need is in a tag at the end of each file's name,
// so one listing of the directory is enough, however many files it has.
package dumpdir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// Source is a writer of automatic dumps.
type Source struct {
	Dir string
	// Kind names a sort of dump. Each kind has a bound of its own.
	Kind string
	// Began is when the thing that is dumped was made.
	Began time.Time
	// Latest is how many of the latest failures keep their dumps.
	Latest int
}

// NewPath returns the path for a dump that is written now. Its name is the stem, a tag and the extension.
func (s Source) NewPath(stem, extension string) string {
	return filepath.Join(s.Dir, newName(s.Kind, stem, extension, s.stamp()))
}

func (s Source) stamp() stamp {
	return stamp{Began: s.Began.UnixNano(), Written: time.Now().UnixNano(), Host: hostHash()}
}

// Prune removes the dumps of the failures that are not worth keeping. It removes only files of the source's
// kind that have their names from NewPath, and none that can be of the same failure as the source's own dumps.
func (s Source) Prune() error {
	entries, err := os.ReadDir(s.Dir)
	if err != nil {
		return err
	}
	var dumps []dump
	for _, e := range entries {
		if at, ours := parseName(s.Kind, e.Name()); ours && e.Type().IsRegular() {
			dumps = append(dumps, dump{e.Name(), at})
		}
	}
	var firstErr error
	for _, d := range surplus(dumps, s.stamp(), s.Latest) {
		err := os.Remove(filepath.Join(s.Dir, d.name))
		if firstErr == nil && !errors.Is(err, fs.ErrNotExist) { // The other ranks remove the same files.
			firstErr = err
		}
	}
	return firstErr
}

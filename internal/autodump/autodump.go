// Package autodump writes snapshots to files when memory runs out or a signal comes.
// It is apart from package snapshot/dump so that the root package can use it without net/http.
package autodump

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/internal/dumpdir"
	"github.com/segalloc/segalloc/internal/format/schema"
	"github.com/segalloc/segalloc/snapshot"
)

// dirVariable is the environment variable that names the directory. Communicators' dumps go there too.
const dirVariable = "SEGALLOC_DUMP_DIR"

// longestWait is how long after its start a run of dumps holds anyone up. The writes then go on by themselves.
const longestWait = 30 * time.Second

// latestRuns is how many of the latest runs of a program keep their snapshots of each cause.
const latestRuns = 4

// Source is what is dumped.
type Source interface {
	Snapshot() *snapshot.Snapshot
	ObserveOOM(f func(e *alloc.OOMError, take func() *snapshot.Snapshot)) (cancel func())
	Logger() *slog.Logger
}

// Missing reports whether src is nil, or is the nil that a failed Open returns.
func Missing(src Source) bool { return src == nil || reflect.ValueOf(src).IsZero() }

// Config says where dumps go. Its zero value is the default.
type Config struct {
	Dir    string
	Format schema.Format
	Notify func(path string, err error)
}

// dumper writes one file at a time.
type dumper struct {
	Config
	log       *slog.Logger
	cause     string // for names and the log
	source    dumpdir.Source
	mostFiles int // The dumper keeps this many of its own files.
	writeFile func(path string, snap *snapshot.Snapshot) error

	mu        sync.Mutex
	last      *attempt // never nil
	stopped   bool
	rateLimit *rateLimit // nil if dumps need no pauses
	files     []string   // These are the dumper's own files, oldest first.
}

// attempt is the writing of one file. It starts when the one before it has ended.
type attempt struct {
	deadline time.Time // of anyone's wait for it
	ended    chan struct{}
}

// await waits until c is closed, or the attempt has taken too long.
func (a *attempt) await(c <-chan struct{}) {
	select {
	case <-c:
	case <-time.After(time.Until(a.deadline)):
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// newDumper tries the directory, so that a bad one is found now and not when the job fails.
func newDumper(src Source, c Config, cause string, mostFiles int) (*dumper, error) {
	if Missing(src) {
		return nil, fmt.Errorf("dump: %w: nothing to dump", alloc.ErrInvalid)
	}
	dir, err := filepath.Abs(cmp.Or(c.Dir, os.Getenv(dirVariable), os.TempDir()))
	if err == nil {
		err = atomicfile.Check(filepath.Join(dir, FileName(cause, nil, c.Format)))
	}
	if err != nil {
		return nil, fmt.Errorf("dump: cannot write to %s: %w", dir, err)
	}
	c.Dir = dir
	none := &attempt{ended: make(chan struct{})}
	close(none.ended)
	return &dumper{
		Config: c, log: src.Logger(), cause: cause, mostFiles: mostFiles, writeFile: schema.WriteFile, last: none,
		source: dumpdir.Source{Dir: dir, Kind: cause, Began: time.Now(), Latest: latestRuns},
	}, nil
}

// dump takes a snapshot at once and writes it in its turn, unless there is to be no dump. It returns the path, if the file was
// written in time. Even without a dump it waits for those under way: the caller may be about to end the program.
func (d *dumper) dump(take func() *snapshot.Snapshot) string {
	before, a := d.begin()
	if a == nil {
		before.await(before.ended)
		return ""
	}
	began, snap := time.Now(), take()
	path, reported := d.source.NewPath(stem(d.cause, snap), Extension(d.Format)), make(chan struct{})
	var err error
	go func() {
		defer close(reported)
		<-before.ended
		err = d.writeFile(path, snap)
		d.account(time.Since(began), path, err)
		close(a.ended)
		d.report(path, err)
	}()
	if a.await(reported); !isClosed(a.ended) {
		d.log.Warn("a snapshot is slow to write; going on without it", "path", path)
	} else if err == nil {
		return path
	}
	return ""
}

// begin returns the last attempt, and a new one if there is to be a dump.
func (d *dumper) begin() (before, a *attempt) {
	d.mu.Lock()
	defer d.mu.Unlock()
	before, deadline := d.last, time.Now().Add(longestWait)
	busy := !isClosed(before.ended)
	if busy {
		deadline = before.deadline
	}
	if d.stopped || !time.Now().Before(deadline) || !d.rateLimit.grant(busy) {
		return before, nil
	}
	d.last = &attempt{deadline, make(chan struct{})}
	return before, d.last
}

// account records an attempt. It removes the dumper's own file that is one too many, and the files of old runs.
// The dumper's first file is kept, since the history of a program that retries fills up with its failures.
func (d *dumper) account(took time.Duration, path string, err error) {
	var surplus string
	d.mu.Lock()
	d.rateLimit.pause(took)
	if err == nil {
		d.files = append(d.files, path)
	}
	if len(d.files) > d.mostFiles {
		surplus = d.files[1]
		d.files = slices.Delete(d.files, 1, 2)
	}
	d.mu.Unlock()
	if surplus != "" {
		if err := os.Remove(surplus); err != nil && !os.IsNotExist(err) {
			d.log.Warn("cannot remove an earlier snapshot", "path", surplus, "error", err)
		}
	}
	if err := d.source.Prune(); err != nil {
		d.log.Warn("cannot remove the snapshots of earlier runs", "error", err)
	}
}

func (d *dumper) report(path string, err error) {
	if err != nil {
		d.log.Error("cannot write a snapshot", "cause", d.cause, "path", path, "error", err)
	} else {
		d.log.Info("snapshot written", "cause", d.cause, "path", path)
	}
	if d.Notify != nil {
		d.Notify(path, err)
	}
}

// awaitWrite waits for the last attempt, however long it takes.
func (d *dumper) awaitWrite() {
	d.mu.Lock()
	last := d.last
	d.mu.Unlock()
	<-last.ended
}

// stop lets no dump begin, and waits for those under way.
func (d *dumper) stop() {
	d.mu.Lock()
	d.stopped = true
	last := d.last
	d.mu.Unlock()
	last.await(last.ended)
}

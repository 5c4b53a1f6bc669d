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
	"sync"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/internal/atomicfile"
	"github.com/segalloc/segalloc/snapshot"
	"github.com/segalloc/segalloc/snapshot/snapfile"
)

// DirVariable is the environment variable that names the directory. Communicators' dumps go there too.
const DirVariable = "SEGALLOC_DUMP_DIR"

// longestWait is how long after its start a dump holds anyone up. The write then goes on by itself.
const longestWait = 30 * time.Second

// Source is what is dumped.
type Source interface {
	Snapshot() *snapshot.Snapshot
	ObserveOOM(wanted func(*alloc.OOMError) bool, f func(*alloc.OOMError, *snapshot.Snapshot)) (cancel func())
	Logger() *slog.Logger
}

// Missing reports whether src is nil, or is the nil that a failed Open returns.
func Missing(src Source) bool { return src == nil || reflect.ValueOf(src).IsZero() }

// Config says where dumps go. Its zero value is the default.
type Config struct {
	Dir    string
	Format snapfile.Format
	Notify func(path string, err error)
}

// dumper writes one file at a time.
type dumper struct {
	Config
	log       *slog.Logger
	cause     string // for names and the log
	writeFile func(path string, snap *snapshot.Snapshot) error

	mu      sync.Mutex
	current *attempt // nil unless one is under way
	stopped bool
	ration  *ration // nil if there is no bound
}

// attempt is the writing of one file.
type attempt struct {
	began time.Time
	ended chan struct{}
}

// await reports whether c is closed before the attempt has taken too long.
func (a *attempt) await(c <-chan struct{}) bool {
	timer := time.NewTimer(longestWait - time.Since(a.began))
	defer timer.Stop()
	select {
	case <-c:
		return true
	case <-timer.C:
		return false
	}
}

// newDumper tries the directory, so that a bad one is found now and not when the job fails.
func newDumper(src Source, c Config, cause string) (*dumper, error) {
	if Missing(src) {
		return nil, fmt.Errorf("dump: %w: nothing to dump", alloc.ErrInvalid)
	}
	dir, err := filepath.Abs(cmp.Or(c.Dir, os.Getenv(DirVariable), os.TempDir()))
	if err == nil {
		err = atomicfile.Check(filepath.Join(dir, FileName(cause, nil, c.Format)))
	}
	if err != nil {
		return nil, fmt.Errorf("dump: cannot write to %s: %w", dir, err)
	}
	c.Dir = dir
	return &dumper{Config: c, log: src.Logger(), cause: cause, writeFile: snapfile.WriteFile}, nil
}

// begin reports whether the caller is to call write. It first waits for a dump that
// is under way, even if it will say no: the caller may be about to end the program.
func (d *dumper) begin() bool {
	d.mu.Lock()
	for d.current != nil {
		other := d.current
		d.mu.Unlock()
		if !other.await(other.ended) {
			return false
		}
		d.mu.Lock()
	}
	defer d.mu.Unlock()
	if d.stopped || !d.ration.allows() {
		return false
	}
	d.current = &attempt{time.Now(), make(chan struct{})}
	return true
}

// write ends what begin began. It returns the path, or nothing if the file could not be written in time.
func (d *dumper) write(snap *snapshot.Snapshot) string {
	d.mu.Lock()
	a := d.current
	d.mu.Unlock()
	path, reported := filepath.Join(d.Dir, FileName(d.cause, snap, d.Format)), make(chan struct{})
	var err error
	go func() {
		defer close(reported)
		err = d.writeFile(path, snap)
		d.end(a, path, err)
		d.report(path, err)
	}()
	if !a.await(reported) {
		d.log.Warn("a snapshot is slow to write; going on without it", "path", path)
	} else if err == nil {
		return path
	}
	return ""
}

func (d *dumper) end(a *attempt, path string, err error) {
	d.mu.Lock()
	surplus := d.ration.spend(time.Since(a.began), path, err == nil)
	d.mu.Unlock()
	if surplus != "" {
		if err := os.Remove(surplus); err != nil && !os.IsNotExist(err) {
			d.log.Warn("cannot remove an earlier snapshot", "path", surplus, "error", err)
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.current = nil
	close(a.ended)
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

// stop lets no dump begin, and waits for the one under way.
func (d *dumper) stop() {
	d.mu.Lock()
	d.stopped = true
	d.mu.Unlock()
	d.begin()
}

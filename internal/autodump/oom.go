package autodump

import (
	"slices"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot"
)

// What a program that keeps failing may cost.
const (
	mostFiles   = 3           // kept, and written without a pause
	leastPause  = time.Minute // between later dumps
	pauseFactor = 20          // the pause is also so many times as long as the last dump took
)

// ration bounds the time and the disk that dumps take. A nil one bounds nothing.
type ration struct {
	attempts int
	resume   time.Time
	files    []string
}

// grant counts an attempt, if one may begin. busy says that another is under way.
func (r *ration) grant(busy bool) bool {
	if r == nil {
		return true
	}
	if r.attempts >= mostFiles && (busy || time.Now().Before(r.resume)) {
		return false
	}
	r.attempts++
	return true
}

// spend starts the pause after an attempt, and returns a file to remove, if there is one too many. The first is
// kept, since the history of a program that retries fills up with its failures.
func (r *ration) spend(took time.Duration, path string, written bool) (surplus string) {
	if r == nil {
		return ""
	}
	r.resume = time.Now().Add(max(leastPause, pauseFactor*took))
	if written {
		r.files = append(r.files, path)
	}
	if len(r.files) > mostFiles {
		surplus = r.files[1]
		r.files = slices.Delete(r.files, 1, 2)
	}
	return surplus
}

// OnOOM writes a snapshot when an allocation fails, until stop is called.
func OnOOM(src Source, c Config) (stop func(), err error) {
	d, err := newDumper(src, c, "oom")
	if err != nil {
		return func() {}, err
	}
	return d.onOOM(src), nil
}

func (d *dumper) onOOM(src Source) (stop func()) {
	d.ration = new(ration)
	cancel := src.ObserveOOM(func(e *alloc.OOMError, take func() *snapshot.Snapshot) {
		if path := d.dump(take); path != "" {
			e.Dump = path
		}
	})
	return func() {
		d.stop()
		cancel()
	}
}

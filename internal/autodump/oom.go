package autodump

import (
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/snapshot"
)

// These bound the disk space and the time that a program which keeps failing spends on dumps.
const (
	mostOOMFiles = 3           // kept, and written without a pause
	leastPause   = time.Minute // between later dumps
	pauseFactor  = 20          // the pause is also so many times as long as the last dump took
)

// rateLimit bounds the time that dumps take. A nil *rateLimit bounds nothing.
type rateLimit struct {
	attempts int
	resume   time.Time
}

// grant counts an attempt, if one may begin. busy says that another is under way.
func (r *rateLimit) grant(busy bool) bool {
	if r == nil {
		return true
	}
	if r.attempts >= mostOOMFiles && (busy || time.Now().Before(r.resume)) {
		return false
	}
	r.attempts++
	return true
}

// pause starts the pause after an attempt.
func (r *rateLimit) pause(took time.Duration) {
	if r != nil {
		r.resume = time.Now().Add(max(leastPause, pauseFactor*took))
	}
}

// OnOOM writes a snapshot when an allocation fails, until stop is called.
func OnOOM(src Source, c Config) (stop func(), err error) {
	d, err := newDumper(src, c, "oom", mostOOMFiles)
	if err != nil {
		return func() {}, err
	}
	return d.onOOM(src), nil
}

func (d *dumper) onOOM(src Source) (stop func()) {
	d.rateLimit = new(rateLimit)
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

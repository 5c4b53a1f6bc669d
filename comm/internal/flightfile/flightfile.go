// Package flightfile writes the dump of a group that has failed, and bounds the number of such dumps.
package flightfile

import (
	"context"
	"fmt"
	"regexp"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/dumpdir"
)

// latestFailures is how many of the latest failures keep their dumps.
const latestFailures = 12

// Group is one rank's side of the group that has failed.
type Group struct {
	ID     string
	Member int       // the rank's number in the job
	Born   time.Time // when the rank made the group, which tells this failure from earlier ones
}

var unsafeInName = regexp.MustCompile(`[^0-9A-Za-z]`)

// Save writes a dump in dir, and removes the dumps of old failures. It waits for no longer than patience, since
// the directory may hang. It returns the file's path if the file is there by then, even beside an error.
func Save(dir string, g Group, d *flight.Dump, patience time.Duration) (path string, err error) {
	source := dumpdir.Source{Dir: dir, Kind: "flight", Began: g.Born, Latest: latestFailures}
	path = source.NewPath(fmt.Sprintf("segalloc-%.100s-rank%d", unsafeInName.ReplaceAllString(g.ID, "-"), g.Member), "json")
	written, pruned := make(chan error, 1), make(chan error, 1)
	go func() {
		written <- d.WriteFile(path)
		pruned <- source.Prune() // A write may have failed for want of the room that this makes.
	}()
	expired := time.After(patience)
	select {
	case err = <-written:
	case <-expired:
		return "", fmt.Errorf("writing %s: %w", path, context.DeadlineExceeded)
	}
	// The program may end as soon as it hears of the failure, and one that always does must prune too.
	var pruneErr error
	select {
	case pruneErr = <-pruned:
	case <-expired:
	}
	if err != nil {
		return "", err
	}
	if pruneErr != nil {
		return path, fmt.Errorf("removing old dumps: %w", pruneErr)
	}
	return path, nil
}

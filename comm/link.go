package comm

import (
	"context"
	"fmt"
	"time"
)

// Link carries word between the ranks of a job, outside any engine, so it still
// works when a group has failed. Package job has one for processes.
//
// A member is a rank of the job. Lists of members hold the caller, in any order.
// Every method may be called from any goroutine.
type Link interface {
	// Rank returns this process's member number, and Size how many the job began with.
	Rank() int
	Size() int

	// Meet hands in data, and returns that of each member that came, the caller
	// included. All who return without an error get the same members. A member's
	// n-th call with a key meets the others' n-th.
	//
	// With no patience, all must come: it fails, and names them, as soon as one has
	// died or left, or if some are missing when ctx ends. With patience, it does not wait
	// for the dead, and waits that long for the living. One that comes too late gets an error.
	Meet(ctx context.Context, key string, members []int, patience time.Duration, data []byte) (map[int][]byte, error)

	// Follow has ended called, at most once, when another of the members dies or
	// announces the end of group, even if it did so earlier. A member that leaves the
	// job in good order has not died. ended returns quickly.
	Follow(group string, members []int, ended func(PeerError)) (stop func())

	// Announce tells the other members that the caller is about to abort group. It
	// returns once each one's ended has returned or it cannot be reached, or when ctx ends.
	Announce(ctx context.Context, group string, members []int, notice PeerError)
}

// PeerError means that another rank has died, or has aborted the group.
type PeerError struct {
	Member int  // its rank in the job
	Died   bool // its process is gone
	// Fault is false if it aborted by choice, with nothing unfinished.
	Fault  bool
	Reason string // may be empty
}

func (e *PeerError) Error() string {
	text := fmt.Sprintf("rank %d has aborted", e.Member)
	if e.Died {
		text = fmt.Sprintf("rank %d has died", e.Member)
	}
	if e.Reason != "" {
		text += ": " + e.Reason
	}
	return text
}

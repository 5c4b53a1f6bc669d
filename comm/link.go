package comm

import (
	"context"
	"fmt"
	"time"
)

// Link carries messages between the ranks of a job, outside any engine, so it still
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

	// MeetMajority returns the members that go on together, in ascending order. It waits as Meet
	// does with patience, and needs more than half of the members that are not known to have
	// ended. Only proof counts as that: a member that is silent, stopped or cut off has not ended.
	//
	// A key has one result at most, and a member that is not in it gets an error. An error that
	// matches [ErrNoMajority] decides nothing: the others may still meet, and the caller may call again.
	MeetMajority(ctx context.Context, key string, members []int, patience time.Duration) ([]int, error)

	// Follow has ended called, at most once, when another of the members dies or
	// announces the end of group, even if it did so earlier. A member that leaves the
	// job in good order has not died. ended returns quickly.
	Follow(group string, members []int, ended func(PeerError)) (stop func())

	// Announce tells the other members that the caller is about to abort group. It returns
	// once each one's ended has returned, or that member has ended, or it cannot hold a lease
	// that covers the caller. That takes a few seconds at most. It returns early if ctx ends,
	// and Leased then vouches for nothing.
	Announce(ctx context.Context, group string, members []int, notice PeerError)

	// Leased reports true only if no other of the members has returned from an Announce whose
	// notice has yet to reach this member's ended. It does not wait, and makes no garbage.
	//
	// After false, ask again soon: within a bounded time it is true again, or ended is called.
	// An error means that it will never be true again.
	Leased(members []int) (bool, error)
}

// PeerError means that another rank has died, or has aborted the group.
type PeerError struct {
	Member int  // its rank in the job
	Died   bool // its process is gone, or has stopped answering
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

package job

import (
	"context"
	"hash/maphash"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm"
)

// A lease lets a rank conclude from silence that no member of its group has aborted.
//
// A promise is a rank's word that for leaseTime it will return from no Announce that a
// member has yet to acknowledge. It excludes the ranks that have yet to acknowledge an
// earlier notice. Announce keeps every promise in the same way: it waits for each
// acknowledgement, or else for longer than any promise lasts.
//
// A lease is the promises of all the other members. The lowest member, called the collector,
// collects them and passes them on, so that a renewal costs a group of n ranks 2n messages
// and not n². No rank outside the group has a part in it. A rank counts a promise from the
// moment before it asked, so a delay or a stop at any point only shortens the lease.
const (
	leaseTime = 3 * time.Second
	// announceLimit exceeds leaseTime by the most that the rates of two clocks may differ.
	announceLimit = leaseTime + leaseTime/10
	// collectBelow is the time left on a promise at which the collector asks for a new one.
	collectBelow = 2 * time.Second
	// renewBelow is the time left on a lease at which a rank that uses it renews it.
	renewBelow = time.Second
	// collectLimit is how long a collector waits for promises, and renewLimit how long a rank waits for the collector.
	collectLimit = 2 * answerWait
	renewLimit   = collectLimit + answerWait
)

// leases is a rank's state as a holder of leases and as a collector. Job.mu guards it.
// Its times are readings of Job.clock.
type leases struct {
	covered   []time.Duration     // by rank: until when its promise covers this rank
	renewals  map[uint64]*renewal // those in progress, by the hash of their members
	leftEarly []bool              // by rank: it has left the job with a group open, which it may yet abort
	promises  []promise           // by rank: what this rank has collected as a collector
}

type renewal struct {
	needed bool // Leased has returned false since the renewal began
}

type promise struct {
	until    time.Duration
	excludes rankSet
	asking   bool // a request for a new promise is under way
}

func newLeases(size int) leases {
	return leases{
		covered: make([]time.Duration, size), renewals: map[uint64]*renewal{}, leftEarly: make([]bool, size), promises: make([]promise, size),
	}
}

// clock is monotonic, and goes on while the process is stopped.
func (j *Job) clock() time.Duration { return time.Since(j.started) }

// Leased reports whether every notice from an [Job.Announce] that has returned on one of members
// has reached this rank's followers. If so, work that has finished by now is sound. It does not wait.
//
// After false, ask again soon: the lease is being renewed. A lease lasts 3 seconds, and is renewed only while it is in use, so the
// first call after a pause is false for two round trips. A rank renews every 1 to 2 seconds through the lowest member, which makes
// or takes one or two short connections a second for each member. The members' clocks must run at the same rate within 10%.
//
// A member that is stopped or cut off holds up the leases of its own groups only. Once this
// rank has needed a lease for 15 seconds, its followers are told that the member has died.
//
// The error is [ErrClosed], or a [*comm.PeerError] for a member that has died, or that has closed its job before its groups.
func (j *Job) Leased(members []int) (bool, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.open.Err() != nil {
		return false, ErrClosed
	}
	now := j.clock()
	remaining := leaseTime
	for _, r := range members {
		if r < 0 || r >= j.env.Size {
			return false, invalid("member %d is outside a job of %d", r, j.env.Size)
		}
		switch j.fates[r] {
		case living:
			if r != j.env.Rank {
				remaining = min(remaining, j.leases.covered[r]-now)
			}
		case left:
			if j.leases.leftEarly[r] && j.leases.covered[r] <= now {
				return false, &comm.PeerError{Member: r, Fault: true, Reason: "it has closed its job before its groups"}
			}
		case died, unreachable:
			death := j.fates[r].notice(r)
			return false, &death
		}
	}
	if remaining < renewBelow {
		renewal := j.renewalFor(members)
		renewal.needed = renewal.needed || remaining <= 0
	}
	return remaining > 0 && j.notifying == 0, nil
}

var membersSeed = maphash.MakeSeed()

// renewalFor returns the renewal in progress for these members, which it starts if there is none. It needs j.mu.
func (j *Job) renewalFor(members []int) *renewal {
	var hash uint64
	for _, r := range members {
		hash += maphash.Comparable(membersSeed, r) // a sum, since the order of members is free
	}
	if running := j.leases.renewals[hash]; running != nil {
		return running
	}
	started := new(renewal)
	j.leases.renewals[hash] = started
	sorted := slices.Sorted(slices.Values(members))
	j.wg.Go(func() { j.renew(hash, sorted) })
	return started
}

// renew asks for a lease until it has one, nobody needs one, or the group has failed.
func (j *Job) renew(hash uint64, members []int) {
	var spent time.Duration
	for pause := time.Millisecond; ; pause = min(2*pause, answerWait/2) {
		began := j.clock()
		silent := j.renewOnce(members)
		j.mu.Lock()
		silent = slices.DeleteFunc(silent, func(r int) bool { return j.fates[r] != living })
		again := len(silent) > 0 && j.leases.renewals[hash].needed && j.open.Err() == nil
		if again && spent >= j.silenceLimit {
			// The rank keeps its fate, since it may be only stopped, and can then still regroup.
			j.notifyAll(unreachable.notice(silent[0]))
			again = false
		}
		if !again {
			delete(j.leases.renewals, hash)
		}
		j.mu.Unlock()
		if !again {
			return
		}
		sleep(j.open, pause)
		spent += min(j.clock()-began, renewLimit+pause) // in any longer time, this process was stopped
	}
}

// renewOnce asks the collector for the members' promises, and returns the members whose promise it did not get.
func (j *Job) renewOnce(members []int) (silent []int) {
	var others []int
	j.locked(func() {
		others = slices.DeleteFunc(slices.Clone(members), func(r int) bool { return r == j.env.Rank || j.fates[r] == left })
	})
	if len(others) == 0 {
		return nil
	}
	asked := j.clock()
	var r receipt
	if collector := others[0]; j.env.Rank < collector {
		r = j.collectPromises(j.env.Rank, others)
	} else {
		ctx, cancel := context.WithTimeout(j.open, renewLimit)
		defer cancel()
		var err error
		if r, err = j.exchange(ctx, collector, message{Kind: msgRenew, Ranks: setOf(others)}, nil, 0); err != nil {
			return []int{collector}
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, member := range others {
		if r.Promised.has(member) {
			j.leases.covered[member] = max(j.leases.covered[member], asked+r.Lease)
		} else {
			silent = append(silent, member)
		}
	}
	return silent
}

// collectPromises is the collector's part. Its receipt has those of members whose promise covers holder, and for how long.
func (j *Job) collectPromises(holder int, members []int) receipt {
	members = slices.DeleteFunc(slices.Clone(members), func(r int) bool { return r >= j.env.Size })
	promises := j.leases.promises
	var stale []int
	j.locked(func() {
		now := j.clock()
		promises[j.env.Rank] = promise{until: now + leaseTime, excludes: j.uninformed()}
		for _, r := range members {
			p := &promises[r]
			if r != j.env.Rank && j.fates[r] == living && !p.asking && (p.until-now < collectBelow || p.excludes.has(holder)) {
				p.asking = true
				stale = append(stale, r)
			}
		}
	})
	if stale != nil {
		j.wg.Go(func() { j.askForPromises(stale) })
	}
	ctx, cancel := context.WithTimeout(j.open, collectLimit)
	defer cancel()
	j.await(ctx, func() bool { return !slices.ContainsFunc(members, func(r int) bool { return promises[r].asking }) })

	j.mu.Lock()
	defer j.mu.Unlock()
	now := j.clock()
	lease := leaseTime
	var promised []int
	for _, r := range members {
		if p := promises[r]; p.until-now > answerWait && !p.excludes.has(holder) {
			promised = append(promised, r)
			lease = min(lease, p.until-now)
		}
	}
	return receipt{Promised: setOf(promised), Lease: lease}
}

func (j *Job) askForPromises(ranks []int) {
	j.fanOut(ranks, func(to int) {
		ctx, cancel := context.WithTimeout(j.open, collectLimit)
		defer cancel()
		asked := j.clock()
		r, err := j.exchange(ctx, to, message{Kind: msgPromise}, nil, 0)
		if err == nil {
			j.locked(func() {
				j.leases.promises[to].until = asked + leaseTime
				j.leases.promises[to].excludes = r.Uninformed
			})
		}
	})
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range ranks {
		j.leases.promises[r].asking = false
	}
	j.wake()
}

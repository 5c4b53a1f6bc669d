package job

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// A majority meeting is one instance of Paxos, whose value is the set of ranks that go on.
// Every member's process is an acceptor, whether or not it has come, and keeps its record of
// the meeting for good. Leaders are chosen as in elect.go. A leader proposes only a set
// that is a majority, so a call that fails for lack of one leaves nothing but a ballot behind.
//
// A member that has ended counts towards no majority, and what it had accepted is lost with
// it. So before a leader decides, it gets its proposal to every other member, or waits until
// those that it cannot reach have found its side unreachable too. A rank that missed the
// decision thus never counts the ranks that made it as ended.

// MeetMajority returns, in ascending order, the members that go on together. They are more than
// half of those not known to have ended. It waits as [Job.Meet] does with patience.
//
// A key has one result at most, which every call gets that does not fail. Ranks that are not in it
// get [ErrLate]. An error that matches [comm.ErrNoMajority] decides nothing, so the rank may call again.
//
// In a partition the larger side goes on after about 21 seconds, once the other side must have noticed
// it too. A rank that has been cut off for 15 seconds stays out when the network heals.
func (j *Job) MeetMajority(ctx context.Context, key string, members []int, patience time.Duration) ([]int, error) {
	members, err := j.sorted(members)
	switch {
	case err != nil:
		return nil, err
	case patience <= 0:
		return nil, invalid("a patience of %v", patience)
	case j.open.Err() != nil:
		return nil, ErrClosed
	case len(members) == 1:
		return members, nil
	}
	ctx, cancel := j.whileOpen(ctx)
	defer cancel()
	a := j.newCall(key, members, "majority")
	a.locked(func() { a.arrive(nil) })
	defer a.locked(func() { a.m.callers-- })

	var ranks []int
	if err = a.elect(ctx, time.Now().Add(patience)); err == nil {
		ranks, err = a.result()
	}
	switch {
	case err != nil && j.open.Err() != nil:
		return nil, ErrClosed
	case err != nil:
		return nil, err
	case !slices.Contains(ranks, j.env.Rank):
		return nil, a.late()
	}
	return ranks, nil
}

// electorate returns the members that are not known to have ended. It needs a.mu.
func (a *meetingCall) electorate() []int {
	return slices.DeleteFunc(slices.Clone(a.members), func(r int) bool { return a.fates[r].ended() })
}

// livingOf returns those of ranks that are living. It needs a.mu.
func (a *meetingCall) livingOf(ranks []int) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(r int) bool { return a.fates[r] != living })
}

func isMajority(ranks, electorate []int) bool {
	set := setOf(ranks)
	count := 0
	for _, r := range electorate {
		if set.has(r) {
			count++
		}
	}
	return 2*count > len(electorate)
}

// majorityError returns an error if this rank need not wait any longer for a majority: too many members
// are unreachable, or a leader has found too few after this rank's deadline. It needs a.mu.
func (a *meetingCall) majorityError(deadline time.Time) error {
	if !a.id.byMajority() {
		return nil
	}
	if reachable := a.livingOf(a.members); !isMajority(reachable, a.electorate()) {
		return a.noMajority(reachable)
	}
	if a.m.tooFewAt.After(deadline) {
		return a.noMajority(a.m.tooFew.list())
	}
	return nil
}

// noMajority is the error for a meeting at which only these ranks are present. It needs a.mu.
func (a *meetingCall) noMajority(present []int) error {
	electorate, set := a.electorate(), setOf(present)
	absent := slices.DeleteFunc(slices.Clone(electorate), set.has)
	return fmt.Errorf("job: %s: %w: %d of %d ranks, without %s", a.name, comm.ErrNoMajority, len(electorate)-len(absent), len(electorate), textfmt.Ranks(absent))
}

// leadMajority tries for a decision under one ballot. It may return nil without one.
func (a *meetingCall) leadMajority(ctx context.Context, deadline time.Time) error {
	// These are read before the roll call, so that it finds all that happened before them.
	overdue := !time.Now().Before(deadline)
	var electorate []int
	a.locked(func() { electorate = a.electorate() })

	ballot := a.claim()
	answered := a.rollCall(ctx, ballot)
	if !a.stillLeads(ctx, ballot) {
		return nil
	}
	var came, awaited []int
	var offer *message
	var changed bool
	a.locked(func() {
		came = slices.DeleteFunc(a.livingOf(answered), func(r int) bool { return a.m.data[r] == nil })
		awaited = slices.DeleteFunc(a.livingOf(a.members), setOf(came).has)
		offer = a.m.offer
		changed = len(a.electorate()) != len(electorate)
	})
	switch {
	case changed:
	case offer != nil && isMajority(answered, electorate):
		a.propose(ctx, ballot, offer.Ranks)
	case !overdue && len(awaited) > 0:
		wait, cancel := context.WithDeadline(ctx, deadline)
		defer cancel()
		a.await(wait, func() bool { return a.superseded(ballot) || a.awaited() == nil || a.majorityError(deadline) != nil })
	case isMajority(came, electorate):
		a.propose(ctx, ballot, setOf(came))
	default:
		a.tell(ctx, came, a.about(msgTooFew, message{Ranks: setOf(came)}), nil)
		a.mu.Lock()
		defer a.mu.Unlock()
		if !a.superseded(ballot) { // or else a new leader may have counted this rank
			return a.noMajority(came)
		}
	}
	return nil
}

// rollCall claims the lead, and returns the members that answered, with this rank.
// It finds out anew who has come, since a rank that came earlier may have given up.
func (a *meetingCall) rollCall(ctx context.Context, ballot int) (answered []int) {
	var expected rankSet
	a.locked(func() {
		expected = a.m.came()
		a.m.data = map[int][]byte{a.env.Rank: {}}
	})
	return a.askMembers(ctx, a.about(msgCall, message{Ballot: ballot}), expected, stallLimit+answerWait)
}

// propose decides on ranks if a majority accepts them.
func (a *meetingCall) propose(ctx context.Context, ballot int, ranks rankSet) {
	proposal := a.about(msgPropose, message{Ballot: ballot, Ranks: ranks})
	a.hearOwn(proposal)
	accepted := a.askMembers(ctx, proposal, ranks, lostAfter+lossSpread)
	var wait time.Duration
	a.locked(func() {
		if slices.ContainsFunc(a.members, func(r int) bool { return a.fates[r] == unreachable }) {
			wait = a.lastLoss + lossSpread - a.clock()
		}
	})
	if !sleep(ctx, wait) || !a.stillLeads(ctx, ballot) {
		return
	}
	var chosen bool
	a.locked(func() { chosen = isMajority(accepted, a.electorate()) })
	if chosen {
		result := a.about(msgDecide, message{Ranks: ranks})
		a.decide(result)
		a.tell(a.open, a.members, result, nil)
	}
}

// askMembers sends msg to every living member, and returns those that answered, with this rank.
// It tries each for limit at most. It waits longer for the answer of an expected member,
// so that one that is merely slow is not left out.
func (a *meetingCall) askMembers(ctx context.Context, msg message, expected rankSet, limit time.Duration) (answered []int) {
	answered = []int{a.env.Rank}
	a.fanOut(a.members, func(to int) {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		wait := answerWait
		if expected.has(to) {
			wait = stallLimit
		}
		r, ok := a.sendUntilDelivered(ctx, to, msg, wait)
		if !ok {
			return
		}
		a.applyReceipt(r)
		a.locked(func() {
			answered = append(answered, to)
			if r.Here {
				a.m.data[to] = []byte{}
			}
		})
	})
	return answered
}

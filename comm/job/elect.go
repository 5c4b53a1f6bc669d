package job

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// A meeting with patience has no majority to rely on: one survivor is enough. It
// relies instead on messages reaching stopped ranks. A leader, under a ballot above all it has heard of:
//
//	calls every member      then drains, and takes over the highest proposal that it finds
//	proposes to every one   then drains, and steps down if it finds a higher ballot
//	decides
//
// Each of two leaders writes to the other before it reads. So the earlier one sees
// the call and does not decide, or the later one sees the proposal and repeats it.
// Timeouts only choose who leads.

// elect takes part in a meeting with patience or by majority, until it is over or this rank is left out.
func (a *meetingCall) elect(ctx context.Context, deadline time.Time) error {
	passed := map[int]bool{} // leaders that did not answer under this ballot
	leader, ballot := a.members[0], 0
	lead := a.lead
	if a.id.byMajority() {
		lead = a.leadMajority
	}
	for {
		var over, late bool
		var majorityError error
		a.locked(func() {
			over, late, majorityError = a.over(), a.leftOut(), a.majorityError(deadline)
			if a.m.ballot != ballot {
				ballot = a.m.ballot
				clear(passed)
			}
			if ctx.Err() == nil {
				leader = a.leader(passed)
			}
		})
		switch {
		case over:
			a.forwardResult()
			return nil
		case late:
			return a.late()
		case majorityError != nil:
			return majorityError
		case ctx.Err() != nil:
			return a.unfinished(ctx, leader)
		case leader == a.env.Rank:
			if err := lead(ctx, deadline); err != nil {
				return err
			}
			continue
		}
		overdue := !time.Now().Before(deadline)
		r, _ := a.send(ctx, leader, a.about(msgArrive, message{}), a.own)
		a.applyReceipt(r)
		if r.Over || overdue && !r.Here {
			passed[leader] = true
			continue
		}
		pause := time.Until(deadline)
		if overdue {
			pause = answerWait
		}
		wait, cancel := context.WithTimeout(ctx, pause)
		a.await(wait, func() bool {
			return a.superseded(ballot) || a.fates[leader] != living || a.majorityError(deadline) != nil
		})
		cancel()
	}
}

// forwardResult passes on another leader's decision, if some member takes this rank for the leader. That leader may
// have died after telling only some, and the rest would wait for this rank until their patience ended.
func (a *meetingCall) forwardResult() {
	var result *message
	a.locked(func() {
		if a.m.followed && !a.decided {
			result = a.m.result
		}
	})
	if result == nil {
		return
	}
	receivers := result.Ranks.list()
	if a.id.byMajority() {
		receivers = a.members
	}
	a.tell(a.open, receivers, a.about(msgDecide, message{Ranks: result.Ranks}), nil)
}

// leader returns the owner of the highest ballot, or else the lowest member that may lead. It needs a.mu.
func (a *meetingCall) leader(passed map[int]bool) int {
	able := func(r int) bool { return a.fates[r] == living && !passed[r] }
	if owner := a.m.ballot % a.env.Size; a.m.ballot > 0 && able(owner) {
		return owner
	}
	return a.members[slices.IndexFunc(a.members, able)] // this rank is always able
}

// leftOut reports whether a proposal leaves this rank out for good. In a majority meeting only the result does. It needs a.mu.
func (a *meetingCall) leftOut() bool {
	return !a.id.byMajority() && a.m.offer != nil && !a.m.offer.Ranks.has(a.env.Rank)
}

func (a *meetingCall) late() error { return fmt.Errorf("%w: %s", ErrLate, a.name) }

// unfinished is the error for a context that ended. Only a leader knows who came.
func (a *meetingCall) unfinished(ctx context.Context, leader int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if leader == a.env.Rank {
		if missing := a.awaited(); missing != nil {
			return absence{Missing: setOf(missing), Ending: endingOf(ctx)}.err(a.name)
		}
	}
	return fmt.Errorf("job: %s, led by rank %d: %w", a.name, leader, ctx.Err())
}

// awaited returns the living members that have not come. It needs a.mu.
func (a *meetingCall) awaited() (missing []int) {
	for _, r := range a.m.lacks(a.members) {
		if a.fates[r] == living {
			missing = append(missing, r)
		}
	}
	return missing
}

// claim takes a ballot of this rank's own, above all that it has heard of.
func (a *meetingCall) claim() (ballot int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.m.ballot = (a.m.ballot/a.env.Size+1)*a.env.Size + a.env.Rank
	return a.m.ballot
}

// superseded reports whether nothing more can be decided under ballot. It needs a.mu.
func (a *meetingCall) superseded(ballot int) bool {
	return a.m.ballot != ballot || a.over() || a.leftOut()
}

// stillLeads reads the messages that have arrived, and reports whether ballot is still the highest.
func (a *meetingCall) stillLeads(ctx context.Context, ballot int) (yes bool) {
	if a.drain(ctx) {
		a.locked(func() { yes = !a.superseded(ballot) })
	}
	return yes && ctx.Err() == nil
}

// lead tries for a decision under one ballot. It may return nil without one.
func (a *meetingCall) lead(ctx context.Context, deadline time.Time) error {
	ballot := a.claim()
	completed := a.call(ctx, ballot)
	if !a.stillLeads(ctx, ballot) {
		return nil
	}
	var offer *message
	if a.locked(func() { offer = a.m.offer }); offer == nil {
		if completed { // its proposal never got here
			return a.late()
		}
		wait, cancel := context.WithDeadline(ctx, deadline)
		a.await(wait, func() bool { return a.superseded(ballot) || a.awaited() == nil })
		cancel()
		if !a.stillLeads(ctx, ballot) {
			return nil
		}
		wait, cancel = context.WithTimeout(ctx, answerWait)
		a.await(wait, func() bool { return a.m.loading == 0 }) // arrivals that the drain found
		cancel()
		a.locked(func() {
			offer = &message{Ranks: setOf(slices.DeleteFunc(slices.Clone(a.members), func(r int) bool {
				_, came := a.m.data[r]
				return !came || a.fates[r] != living
			}))}
		})
	}

	ranks := offer.Ranks.list()
	data, err := a.load(ctx, ranks)
	if err != nil {
		return err
	}
	proposal, all := a.about(msgPropose, message{Ballot: ballot, Ranks: offer.Ranks}), payloadsOf(ranks, data)
	a.hearOwn(proposal)
	a.fanOut(a.members, func(to int) {
		if proposal.Ranks.has(to) {
			a.send(ctx, to, proposal, all)
		} else {
			a.send(ctx, to, proposal, nil)
		}
	})
	if a.stillLeads(ctx, ballot) {
		result := a.about(msgDecide, message{Ranks: proposal.Ranks})
		a.decide(result)
		a.tell(a.open, ranks, result, nil)
	}
	return nil
}

// call claims the lead, takes the data of those who are waiting, and reports whether any has finished.
func (a *meetingCall) call(ctx context.Context, ballot int) (completed bool) {
	a.fanOut(a.members, func(to int) {
		r, _ := a.send(ctx, to, a.about(msgCall, message{Ballot: ballot}), nil)
		a.applyReceipt(r)
		a.locked(func() {
			if completed = completed || r.Completed; r.Here {
				a.m.data[to] = append([]byte{}, r.Data...)
			}
		})
	})
	return completed
}

func (a *meetingCall) hearOwn(msg message) {
	m, _ := a.hearMeeting(msg)
	a.takePayloads(m, msg, nil)
}

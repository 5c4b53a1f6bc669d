package job

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"
)

// MaxData is the most bytes that a member may hand to Meet.
const MaxData = 8 << 10

// meetingCall is one call of Meet or MeetMajority.
type meetingCall struct {
	*Job
	m       *meeting
	id      meetingID
	terms   digest
	name    string
	members []int // ascending
	own     *payloads
	decided bool // the result is this call's own decision
}

// Meet hands in data, and returns that of each member that came. All who return without
// an error get the same members. A member's n-th call with a key meets the others' n-th,
// which must list the same members, and all have patience or all have none.
//
// With no patience all must come. It fails with a [MissingError] as soon as one has
// died or left, or when the context of any that came ends.
//
// With patience it leaves out those that are gone, and those that have not come that long
// after its leader did. They get [ErrLate]. It survives the death or stop of any members,
// at any point; one that fails after it came may still be in the result. It needs no
// majority, so each side of a partition goes on; [Job.MeetMajority] lets only one.
// Stopped members add about 1.5 seconds to it. If the members' data comes to more than some tens of kilobytes,
// a member can get ErrLate too when the leader dies in the middle of sending that to it.
func (j *Job) Meet(ctx context.Context, key string, members []int, patience time.Duration, data []byte) (map[int][]byte, error) {
	members, err := j.sorted(members)
	switch {
	case err != nil:
		return nil, err
	case patience < 0:
		return nil, invalid("a patience of %v", patience)
	case len(data) > MaxData:
		return nil, invalid("%d bytes for a meeting, where the limit is %d", len(data), MaxData)
	case j.open.Err() != nil:
		return nil, ErrClosed
	}
	ctx, cancel := j.whileOpen(ctx)
	defer cancel()
	a := j.enter(key, members, patience > 0, data)
	switch {
	case len(members) == 1:
		a.decide(message{Ranks: setOf(members)})
	case patience > 0:
		err = a.elect(ctx, time.Now().Add(patience))
	case members[0] == j.env.Rank:
		a.gather(ctx)
	default:
		a.followLeader(ctx)
	}
	var all map[int][]byte
	if err == nil {
		all, err = a.collect(ctx)
	}
	a.exit(err == nil)
	if err != nil && j.open.Err() != nil {
		err = ErrClosed
	}
	return all, err
}

// newCall prepares a call, which meets only those with the same members and manner.
func (j *Job) newCall(key string, members []int, manner string) *meetingCall {
	return &meetingCall{
		Job: j, id: meetingID{Key: digestOf(key)}, name: fmt.Sprintf("meeting %.100q", key),
		members: members, terms: digestOf(fmt.Sprintf("%s %x", manner, setOf(members))),
	}
}

// enter joins the next meeting with this key.
func (j *Job) enter(key string, members []int, patient bool, data []byte) *meetingCall {
	a := j.newCall(key, members, fmt.Sprint("patient=", patient))
	j.mu.Lock()
	defer j.mu.Unlock()
	s := j.series[a.id.Key]
	s.entered++
	j.series[a.id.Key], a.id.N = s, s.entered
	a.arrive(data)
	return a
}

// arrive puts this rank and its data in the meeting's record. It needs a.mu.
func (a *meetingCall) arrive(data []byte) {
	a.m = a.meetingFor(a.id, a.terms)
	a.m.callers++
	if a.m.quit == nil { // or else this rank is the one that came too late
		a.m.data[a.env.Rank] = append([]byte{}, data...)
	}
	a.own = payloadsOf([]int{a.env.Rank}, a.m.data)
}

func (a *meetingCall) exit(completed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.meetings, a.id)
	if s := a.series[a.id.Key]; completed && s.completed < a.id.N {
		s.completed = a.id.N
		a.series[a.id.Key] = s
	}
}

// about addresses a message to this meeting.
func (a *meetingCall) about(k kind, n message) message {
	n.Kind, n.Meeting, n.Terms = k, a.id, a.terms
	return n
}

// decide sets this rank's result, unless it has one.
func (a *meetingCall) decide(result message) {
	a.locked(func() {
		if a.m.result == nil {
			a.m.result, a.decided = &result, true
		}
	})
}

// applyReceipt takes in what a receipt says of the meeting.
func (a *meetingCall) applyReceipt(r receipt) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.m.consider(r.Offer)
	if r.Mismatch || r.Ballot > a.m.ballot || r.Result != nil {
		a.m.mismatch = a.m.mismatch || r.Mismatch
		a.m.ballot = max(a.m.ballot, r.Ballot)
		a.m.result = cmp.Or(a.m.result, r.Result)
		a.wake()
	}
}

// over reports whether there is no more to wait for. It needs a.mu.
func (a *meetingCall) over() bool { return a.m.result != nil || a.m.mismatch }

// losses returns the members that are gone. It needs a.mu.
func (a *meetingCall) losses() (lost absence, some bool) {
	var by [unreachable + 1][]int
	for _, r := range a.members {
		if f := a.fates[r]; f != living {
			by[f], some = append(by[f], r), true
		}
	}
	return absence{Died: setOf(append(by[died], by[unreachable]...)), Left: setOf(by[left])}, some
}

// withMissing adds to why the members that have not come, if it is a context that has ended.
func withMissing(why absence, missing []int) *absence {
	if why.Ending != "" {
		why.Missing = setOf(slices.DeleteFunc(missing, func(r int) bool { return why.Died.has(r) || why.Left.has(r) }))
	}
	return &why
}

// gather leads a meeting without patience.
func (a *meetingCall) gather(ctx context.Context) {
	a.await(ctx, func() bool {
		_, lost := a.losses()
		return lost || a.over() || a.m.quit != nil || len(a.m.data) >= len(a.members)
	})
	var result message
	var all *payloads
	var mismatch bool
	a.locked(func() {
		why, lost := a.losses()
		if why.Ending = endingOf(ctx); a.m.quit != nil {
			why, lost = *a.m.quit, a.m.quit.Ending == ""
		}
		if missing := a.m.lacks(a.members); lost || missing != nil {
			result.Failed = withMissing(why, missing)
		} else {
			result.Ranks, all = setOf(a.members), payloadsOf(a.members, a.m.data)
		}
		if mismatch = a.m.mismatch; !mismatch {
			a.m.result = &result
		}
	})
	if !mismatch {
		a.tell(a.open, a.members, a.about(msgDecide, result), all)
	}
}

// followLeader follows in a meeting without patience.
func (a *meetingCall) followLeader(ctx context.Context) {
	leader := a.members[0]
	arrival, cancel := context.WithCancel(a.open)
	arrived := make(chan struct{})
	go func() {
		defer close(arrived)
		r, _ := a.sendUntilAnswered(arrival, leader, a.about(msgArrive, message{}), a.own)
		a.applyReceipt(r)
	}()
	defer func() {
		cancel()
		<-arrived
	}()

	var why absence
	var over, lost bool
	a.await(ctx, func() bool {
		why, lost = a.losses()
		over = a.over()
		return over || lost
	})
	if over {
		return
	}
	// Only the leader knows who came, and whether one that is gone had finished first.
	why.Ending = endingOf(ctx)
	brief, cancelBrief := context.WithTimeout(a.open, 2*answerWait)
	defer cancelBrief()
	select {
	case <-arrived:
	case <-time.After(answerWait):
	}
	r, answered := a.send(brief, leader, a.about(msgQuit, message{Failed: &why}), nil)
	a.applyReceipt(r)
	missing := []int{leader}
	if answered && !r.Over {
		missing = slices.DeleteFunc(slices.Clone(a.members), r.Came.has)
	}
	if r.Over || r.Here { // the result is on its way
		wait := ctx
		if why.Ending != "" {
			wait = brief
		}
		a.await(wait, func() bool { return a.over() || a.fates[leader] != living })
	}
	last, cancelLast := context.WithTimeout(a.open, stallLimit)
	defer cancelLast()
	a.drain(last)
	if len(missing) == 0 {
		missing = []int{leader}
	}
	a.locked(func() {
		if !a.over() {
			why, _ = a.losses()
			why.Ending = endingOf(ctx)
			a.m.result = &message{Failed: withMissing(why, missing)}
		}
	})
}

// load waits for payloads that are on their way, and returns the data of ranks.
func (a *meetingCall) load(ctx context.Context, ranks []int) (map[int][]byte, error) {
	var missing []int
	a.await(ctx, func() bool {
		missing = a.m.lacks(ranks)
		return missing == nil || a.m.loading == 0
	})
	if missing != nil {
		if err := ctx.Err(); err != nil {
			return nil, fmt.Errorf("job: %s: %w", a.name, err)
		}
		return nil, fmt.Errorf("%w: the result of %s was cut short", ErrLate, a.name)
	}
	all := make(map[int][]byte, len(ranks))
	a.locked(func() {
		for _, r := range ranks {
			all[r] = a.m.data[r]
		}
	})
	return all, nil
}

// collect turns the meeting's result into Meet's.
func (a *meetingCall) collect(ctx context.Context) (map[int][]byte, error) {
	ranks, err := a.result()
	if err != nil {
		return nil, err
	}
	return a.load(ctx, ranks)
}

// result returns the ranks that met, once the meeting is over.
func (a *meetingCall) result() ([]int, error) {
	var result *message
	a.locked(func() { result = a.m.result })
	switch {
	case result == nil:
		a.tell(a.open, a.members, message{Kind: msgArrive, Meeting: a.id}, nil) // empty terms differ from everyone's
		return nil, invalid("%s: the ranks disagree on its members, or on whether it has patience", a.name)
	case result.Failed != nil:
		return nil, result.Failed.err(a.name)
	}
	return result.Ranks.list(), nil
}

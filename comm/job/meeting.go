package job

import (
	"maps"
	"slices"
	"time"
)

// meetingID names the N-th meeting with a key, counting from 1. A key has
// only one majority meeting, whose N is 0.
type meetingID struct {
	Key digest
	N   uint64
}

func (id meetingID) byMajority() bool { return id.N == 0 }

// series has the numbers of the latest meetings with a key that this rank entered, and completed.
type series struct{ entered, completed uint64 }

// meeting is what this rank has heard of a meeting, perhaps before entering it. Job.mu guards it.
type meeting struct {
	terms    digest // of the members, and whether there is patience
	mismatch bool   // someone has other terms
	callers  int    // calls of this rank that are in the meeting
	data     map[int][]byte
	loading  int // messages whose payloads are still being read

	quit   *absence // without patience: why a member stopped waiting. Nobody arrives after that.
	ballot int      // with patience: the highest heard of
	offer  *message // and the proposal with the highest ballot
	result *message
	// followed says that a member takes this rank for the leader, and so waits to hear the result from it.
	followed bool

	tooFew   rankSet   // by majority: who had come when a leader last gave up
	tooFewAt time.Time // and when this rank heard of that
}

// meetingFor finds or makes a meeting's record. It needs j.mu.
func (j *Job) meetingFor(id meetingID, terms digest) *meeting {
	m := j.meetings[id]
	if m == nil {
		m = &meeting{terms: terms, data: map[int][]byte{}}
		j.meetings[id] = m
	}
	m.mismatch = m.mismatch || m.terms != terms
	return m
}

// hearMeeting takes in a message about a meeting. It returns nil if the message's payloads are of no use.
func (j *Job) hearMeeting(msg message) (*meeting, receipt) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if s := j.series[msg.Meeting.Key]; !msg.Meeting.byMajority() && msg.Meeting.N <= s.entered && j.meetings[msg.Meeting] == nil {
		return nil, receipt{Over: true, Completed: msg.Meeting.N <= s.completed}
	}
	defer j.wake()
	m := j.meetingFor(msg.Meeting, msg.Terms)
	if m.mismatch {
		return nil, receipt{Mismatch: true}
	}
	r := receipt{Here: m.callers > 0, Over: m.result != nil}
	m.ballot = max(m.ballot, msg.Ballot)
	switch msg.Kind {
	case msgArrive:
		m.followed = true
	case msgQuit:
		if m.quit == nil {
			m.quit = msg.Failed
		}
		r.Came = m.came()
	case msgCall:
		r.Data = slices.Clone(m.data[j.env.Rank]) // Meet may hand the original to its caller
	case msgPropose:
		m.consider(&msg)
	case msgTooFew:
		m.tooFew, m.tooFewAt = msg.Ranks, time.Now()
	case msgDecide:
		if m.result == nil {
			m.result = &msg
		}
	}
	if msg.Meeting.byMajority() {
		r.Ballot, r.Offer, r.Result = m.ballot, m.offer, m.result
	}
	m.loading++
	return m, r
}

// takePayloads follows hearMeeting. A member's data is the same whoever relays it.
func (j *Job) takePayloads(m *meeting, msg message, data map[int][]byte) {
	if m == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if msg.Kind != msgArrive || m.quit == nil {
		maps.Copy(m.data, data)
	}
	m.loading--
	j.wake()
}

// consider keeps a proposal if it has the highest ballot so far.
func (m *meeting) consider(proposal *message) {
	if proposal != nil && (m.offer == nil || m.offer.Ballot < proposal.Ballot) {
		m.offer = proposal
	}
}

// came returns the ranks whose data is here.
func (m *meeting) came() rankSet { return setOf(slices.Collect(maps.Keys(m.data))) }

// lacks returns those of ranks whose data is not here.
func (m *meeting) lacks(ranks []int) (missing []int) {
	for _, r := range ranks {
		if _, ok := m.data[r]; !ok {
			missing = append(missing, r)
		}
	}
	return missing
}

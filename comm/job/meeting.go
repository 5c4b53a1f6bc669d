package job

import (
	"maps"
	"slices"
)

// meetingID names the N-th meeting with a key, counting from 1.
type meetingID struct {
	Key digest
	N   uint64
}

// series has the numbers of the latest meetings with a key that this rank entered, and completed.
type series struct{ entered, completed uint64 }

// meeting is what this rank has heard of a meeting, perhaps before entering it. Job.mu guards it.
type meeting struct {
	terms   digest // of the members, and whether there is patience
	clash   bool   // someone has other terms
	entered bool
	data    map[int][]byte
	loading int // notes whose shares are still being read

	quit   *absence // without patience: why a member stopped waiting. Nobody arrives after that.
	ballot int      // with patience: the highest heard of
	offer  *note    // and the proposal with the highest ballot
	result *note
}

// meetingFor finds or makes a meeting's record. It needs j.mu.
func (j *Job) meetingFor(id meetingID, terms digest) *meeting {
	m := j.meetings[id]
	if m == nil {
		m = &meeting{terms: terms, data: map[int][]byte{}}
		j.meetings[id] = m
	}
	m.clash = m.clash || m.terms != terms
	return m
}

// hearMeeting takes in a note about a meeting. It returns nil if the note's shares are of no use.
func (j *Job) hearMeeting(n note) (*meeting, receipt) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if s := j.series[n.Meeting.Key]; n.Meeting.N <= s.entered && j.meetings[n.Meeting] == nil {
		return nil, receipt{Over: true, Settled: n.Meeting.N <= s.completed}
	}
	defer j.wake()
	m := j.meetingFor(n.Meeting, n.Terms)
	if m.clash {
		return nil, receipt{Clash: true}
	}
	r := receipt{Here: m.entered, Over: m.result != nil}
	m.ballot = max(m.ballot, n.Ballot)
	switch n.Kind {
	case quitting:
		if m.quit == nil {
			m.quit = n.Failed
		}
		r.Came = setOf(slices.Collect(maps.Keys(m.data)))
	case calling:
		r.Data = slices.Clone(m.data[j.env.Rank]) // Meet may hand the original to its caller
	case proposing:
		if m.offer == nil || m.offer.Ballot < n.Ballot {
			m.offer = &n
		}
	case deciding:
		if m.result == nil {
			m.result = &n
		}
	}
	m.loading++
	return m, r
}

// takeShares follows hearMeeting. A member's data is the same whoever relays it.
func (j *Job) takeShares(m *meeting, n note, data map[int][]byte) {
	if m == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if n.Kind != arriving || m.quit == nil {
		maps.Copy(m.data, data)
	}
	m.loading--
	j.wake()
}

// lacks returns those of ranks whose data is not here.
func (m *meeting) lacks(ranks []int) (missing []int) {
	for _, r := range ranks {
		if _, ok := m.data[r]; !ok {
			missing = append(missing, r)
		}
	}
	return missing
}

// Package oplog is the flight recorder: it numbers the operations of one device's groups, and remembers the most recent.
//
// It keeps no reference to a communicator or to its work, so that one that has ended can be collected. Nothing is called under its lock.
package oplog

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/ring"
)

// ringSize is how many operations a device remembers.
const ringSize = 2048

// Stage is how far a launch has got. In the last two stages it is over: the device is done with it.
type Stage uint32

// The stages.
const (
	Launching Stage = iota
	Enqueued
	Finished
	Failed
)

// Launch is what the operations of one launch have in common.
type Launch struct {
	Issued   time.Time
	Captured bool          // It was recorded in a graph.
	Duration time.Duration // It is written before the stage becomes Finished, and is negative if it is not known.
	stage    atomic.Uint32
}

// Stage returns the stage.
func (l *Launch) Stage() Stage { return Stage(l.stage.Load()) }

// SetStage sets the stage.
func (l *Launch) SetStage(s Stage) { l.stage.Store(uint32(s)) }

// Counter says which of a group's counts an operation takes its number from.
type Counter uint8

// The counters.
const (
	Uncounted Counter = iota
	Collective
	Send
	Receive
)

// Op is one operation. The recorder gives no meaning to the fields after Peer.
type Op struct {
	Counter Counter
	Peer    int

	Kind, DataType, Reduction uint8
	Unregistered              bool
	Share                     device.Size
	Pairs                     string
}

// Entry is an operation with its numbers.
type Entry struct {
	Op
	Launch   *Launch
	Group    *Group
	Sequence uint64 // This is the group's count of collectives, or of sends and receives, that includes the operation.
	Turn     uint64 // This is the same for the sends to the peer, or for the receives from it.
	Step     uint64
}

// Identity is what never changes about one rank of a group.
type Identity struct {
	ID, Name  string
	Rank      int
	Members   []int
	Unordered bool
}

// Counts is how many operations a group has issued.
type Counts struct{ Collective, PointToPoint uint64 }

// GroupState is a group at one moment.
type GroupState struct {
	Identity
	Counts
	Sent, Received map[int]uint64 // These count by peer.
	Closed         bool
	Failure        string
}

// Group is one rank's part of the record.
type Group struct {
	recorder *Recorder
	state    GroupState // The recorder's lock guards all but its identity.
}

// Recorder is safe for concurrent use. The zero Recorder is ready.
type Recorder struct {
	mu     sync.Mutex
	id     string
	recent *ring.Ring[Entry] // The first Join makes it.
	steps  uint64
	groups []*Group       // These have not ended.
	names  map[string]int // This counts how often each name has stood in for an ID.
}

// Join adds a group. One without an ID gets one from its name, so ranks that adopt the same groups in the same order get the same.
// It refuses a second rank of one group, since each would wait for the other in the device's order of issue.
func (r *Recorder) Join(id Identity) (*Group, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.id == "" {
		r.id, r.names = rand.Text()[:12], map[string]int{}
		r.recent = ring.New[Entry](ringSize)
	}
	if id.ID == "" {
		name := cmp.Or(id.Name, "unnamed")
		r.names[name]++
		id.ID = fmt.Sprint(name, "-", r.names[name])
	}
	if i := slices.IndexFunc(r.groups, func(other *Group) bool { return other.ID() == id.ID }); i >= 0 {
		return nil, fmt.Errorf("%w: rank %d of the group has the same allocator; open the device once for each", device.ErrInvalid, r.groups[i].state.Rank)
	}
	g := &Group{r, GroupState{Identity: id, Sent: map[int]uint64{}, Received: map[int]uint64{}}}
	r.groups = append(r.groups, g)
	return g, nil
}

// ID returns the group's ID.
func (g *Group) ID() string { return g.state.ID }

// Fail records why the group has failed.
func (g *Group) Fail(reason string) {
	g.recorder.mu.Lock()
	defer g.recorder.mu.Unlock()
	g.state.Failure = reason
}

// Leave records that the group has ended.
func (g *Group) Leave() {
	r := g.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	g.state.Closed = g.state.Failure == ""
	r.groups = slices.DeleteFunc(r.groups, func(other *Group) bool { return other == g })
}

// Counts returns the group's counts so far.
func (g *Group) Counts() Counts {
	g.recorder.mu.Lock()
	defer g.recorder.mu.Unlock()
	return g.state.Counts
}

// Log enters a launch's operations, in the newest step or in a new one. It returns the number of the first, and the counts after the last.
func (g *Group) Log(launch *Launch, sameStep bool, ops ...Op) (first uint64, after Counts) {
	r, s := g.recorder, &g.state
	r.mu.Lock()
	defer r.mu.Unlock()
	if !sameStep {
		r.steps++
	}
	for i, op := range ops {
		e := Entry{Op: op, Launch: launch, Group: g, Step: r.steps}
		switch op.Counter {
		case Uncounted:
		case Collective:
			s.Collective++
			e.Sequence = s.Collective
		case Send, Receive:
			turns := s.Sent
			if op.Counter == Receive {
				turns = s.Received
			}
			turns[op.Peer]++
			s.PointToPoint++
			e.Sequence, e.Turn = s.PointToPoint, turns[op.Peer]
		}
		if i == 0 {
			first = e.Sequence
		}
		*r.recent.Add() = e
	}
	return first, s.Counts
}

// Record is a copy of what a recorder remembers.
type Record struct {
	RecorderID string
	Time       time.Time
	Dropped    uint64       // This many operations have been forgotten.
	Entries    []Entry      // The oldest comes first.
	Groups     []GroupState // These are the groups that have not ended, the one that has asked, and those of the entries.
}

// Record returns the recent operations of all the device's groups.
func (g *Group) Record() Record {
	r := g.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	record := Record{RecorderID: r.id, Time: time.Now()}
	record.Entries, record.Dropped = r.recent.Values()
	groups := append(slices.Clone(r.groups), g)
	for _, e := range record.Entries {
		groups = append(groups, e.Group)
	}
	listed := map[*Group]bool{}
	for _, group := range groups {
		if !listed[group] {
			listed[group] = true
			s := group.state
			s.Members, s.Sent, s.Received = slices.Clone(s.Members), maps.Clone(s.Sent), maps.Clone(s.Received)
			record.Groups = append(record.Groups, s)
		}
	}
	return record
}

// Package flight is the record of a device's recent collectives: the dump that a
// failed group writes, and what the dumps of several ranks say about a hang.
//
// [Read] reads a dump, and [Analyze] compares the dumps of a job, as `segalloc hang` does.
// Package torchdump converts the dumps of PyTorch's flight recorder.
//
// # The dump format
//
// A dump is one JSON object in UTF-8, with the keys of [Dump], [Group] and [Op]. It has at most
// 64 MiB, and at most 262,144 operations or groups. It holds names, sizes and times, and never the contents of a buffer.
// The key "segalloc_flight" gives the version of the format. Version 1 will stay readable, and a reader ignores keys that it does not know.
package flight

import (
	"time"

	"github.com/segalloc/segalloc/device"
)

// Version is the format that this release writes.
const Version = 1

// Dump is what one device has issued lately, on all its groups.
// The device keeps its operations in a ring of fixed size, so a dump has only the latest.
type Dump struct {
	Version int       `json:"segalloc_flight"`
	Time    time.Time `json:"time"`
	Host    string    `json:"host"`
	PID     int       `json:"pid"`
	Device  string    `json:"device"` // such as "cuda:0"
	// Recorder is random, and the same in every dump of one open device.
	Recorder string `json:"recorder"`
	Reason   string `json:"reason,omitempty"` // why it was written
	// Source names the file of another recorder that the dump was converted from.
	Source string `json:"source,omitempty"`
	// Overlapping says that operations may run side by side, as PyTorch's do on their streams.
	// Then only the first unfinished step is known to hold up the rest. Each state was read from
	// the device as the dump was written, so an operation is stuck even if a later one has finished.
	Overlapping bool `json:"overlapping,omitempty"`
	// Incomplete says that a converted dump lacks some calls, and cannot count them in Dropped.
	// The turns of its sends and receives are then a guess.
	Incomplete bool `json:"incomplete,omitempty"`
	// Unrecorded names the calls that the other recorder leaves out, although a rank can wait for others in them.
	Unrecorded string `json:"unrecorded,omitempty"`

	// Groups holds the groups that are open, and those that Ops mentions.
	Groups []Group `json:"groups"`
	// Ops is in the order of issue. Dropped counts the earlier operations, which the ring has lost.
	Ops     []Op   `json:"ops"`
	Dropped uint64 `json:"dropped"`
}

// Group is one rank's view of a group.
type Group struct {
	ID   string `json:"id"`             // the same on all its ranks
	Name string `json:"name,omitempty"` // the name that the user gave it
	Rank int    `json:"rank"`
	// Members gives each rank's number in the job. Where that is not known, it counts from 0.
	Members []int `json:"members"`
	// Unordered says that its operations do not wait for those of other groups, nor theirs for its.
	Unordered bool `json:"unordered,omitempty"`

	// Collectives counts the collectives that the rank has issued. Sent and Received count the point-to-point operations, by peer rank.
	Collectives uint64         `json:"collectives"`
	Sent        map[int]uint64 `json:"sent,omitempty"`
	Received    map[int]uint64 `json:"received,omitempty"`

	Closed  bool   `json:"closed,omitempty"` // it was closed, and not aborted
	Failure string `json:"failure,omitempty"`
}

// State is how far an [Op] had got when the dump was written.
type State string

// The states.
const (
	Launching State = "launching" // the call to the engine has not returned
	Queued    State = "queued"    // on the device, and seen not to have started
	Enqueued  State = "enqueued"  // on the device, and not seen to end
	Finished  State = "finished"
	Failed    State = "failed"   // its launch failed, or it ended after the group had failed
	Captured  State = "captured" // recorded in a graph, and not run
)

// The kinds of operation that are not collectives.
const (
	Send = "send"
	Recv = "recv"
	// Own is whatever an application enqueued itself, under the group's lock. It has no sequence number.
	Own = "own"
)

// Op is one operation.
type Op struct {
	Group string `json:"group"` // its ID
	// Kind is Send, Recv, Own, or a collective: all-reduce, all-gather, reduce-scatter,
	// broadcast, reduce, gather, scatter, all-to-all, permute or barrier.
	Kind string `json:"kind"`
	// Sequence counts from 1 in each group: collectives apart from sends and receives.
	Sequence uint64 `json:"sequence"`
	// Peer is a rank of the group: the root, or the other end of a send or receive.
	Peer *int `json:"peer,omitempty"`
	// Turn says that this is the n-th send to Peer, or the n-th receive from it, from 1.
	Turn uint64 `json:"turn,omitempty"`

	// The ranks of a collective must agree on Kind, Peer and all of these. The two ends of a send must agree on Bytes.
	Bytes        device.Size `json:"bytes"`              // the size of one rank's part
	Received     device.Size `json:"received,omitempty"` // only for an all-to-all whose ranks exchange unequal parts
	Type         string      `json:"type,omitempty"`
	Reduction    string      `json:"reduction,omitempty"`
	Pairs        string      `json:"pairs,omitempty"`        // of a permute, as in "0>1 1>0"
	Unregistered bool        `json:"unregistered,omitempty"` // a buffer is in a pool that the group does not take

	// Step rises through the dump. Operations of one step may run side by side: they are
	// one batch, or one step of a plan. A step starts when the one before has ended.
	Step uint64 `json:"step"`

	State    State         `json:"state"`
	Issued   time.Time     `json:"issued"`
	Duration time.Duration `json:"duration_ns,omitempty"` // on the device, if the group times its work
	// Site is the line of the user's program that issued it, if that is known.
	Site string `json:"site,omitempty"`
}

package comm

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
)

// ringSize is how many operations a device remembers.
const ringSize = 2048

// recorder is the ring of a device's recent operations. Nothing is called under its lock.
type recorder struct {
	id, device string

	mu     sync.Mutex
	ring   []entry
	logged uint64 // entries ever made
	steps  uint64
	groups []*Comm        // that have not ended
	labels map[string]int // how often each has stood in for an ID
}

// entry is one operation, or with no kind, the application's own calls.
type entry struct {
	work           *Work
	sequence, turn uint64
	step           uint64
	share          device.Size
	pairs          string
	peer           int
	kind           Kind
	dataType       DataType
	reduction      Reduction
	unregistered   bool
}

// Sequence counts what a rank has issued on a group. An operation's number is the count that includes it.
type Sequence struct {
	// Collective is the same on every rank after the same calls.
	Collective uint64
	// PointToPoint counts this rank's sends and receives.
	PointToPoint uint64
}

// counts is a group's part of the record. The recorder's lock guards it.
type counts struct {
	Sequence
	sent, received map[int]uint64
	closed         bool
}

func (r *recorder) init(info device.Info) {
	r.id, r.device, r.labels = rand.Text()[:12], info.String(), map[string]int{}
}

// join refuses a second rank of one group: each would wait for the other in the order of issue.
func (r *recorder) join(c *Comm) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.groups, func(other *Comm) bool { return other.id == c.id }); i >= 0 {
		return invalid("rank %d of the group has the same allocator; open the device once for each", r.groups[i].rank)
	}
	r.groups = append(r.groups, c)
	return nil
}

// unique returns an ID for a group whose engine has none. Ranks that adopt the same groups in the same order get the same.
func (r *recorder) unique(label string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	label = cmp.Or(label, "unnamed")
	r.labels[label]++
	return fmt.Sprint(label, "-", r.labels[label])
}

func (r *recorder) part(c *Comm) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c.counts.closed = c.failure.Load() == nil
	r.groups = slices.DeleteFunc(r.groups, func(other *Comm) bool { return other == c })
}

// log numbers w's operations, and enters them in the newest step or in a new one.
func (r *recorder) log(w *Work, ops []checked, sameStep bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !sameStep {
		r.steps++
	}
	n := &w.comm.counts
	for i := range ops {
		op := &ops[i]
		e := entry{work: w, step: r.steps, kind: op.Kind, share: op.share, peer: op.Peer, dataType: op.Type, reduction: op.Reduction}
		switch op.Kind {
		case Send:
			n.sent[op.Peer]++
			e.turn = n.sent[op.Peer]
		case Recv:
			n.received[op.Peer]++
			e.turn = n.received[op.Peer]
		case Permute:
			e.pairs = describePairs(op.Pairs)
		case AllReduce, AllGather, ReduceScatter:
			e.unregistered = op.share > 0 && (!op.send.Registered || !op.recv.Registered)
		case Broadcast:
			e.unregistered = op.share > 0 && !op.recv.Registered
		case Reduce:
			e.unregistered = op.share > 0 && !op.send.Registered
		case Barrier:
			e.share = 0
		}
		count := &n.Collective
		if op.Kind.pointToPoint() {
			count = &n.PointToPoint
		}
		*count++
		if e.sequence = *count; i == 0 {
			w.kind, w.number = op.Kind, e.sequence
		}
		r.add(e)
	}
	w.sequence = n.Sequence
}

// logOwn enters the calls that an application has made under the lock.
func (r *recorder) logOwn(w *Work) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.steps++
	w.sequence = w.comm.counts.Sequence
	r.add(entry{work: w, step: r.steps})
}

func (r *recorder) add(e entry) {
	if len(r.ring) < ringSize {
		r.ring = append(r.ring, e)
	} else {
		r.ring[r.logged%ringSize] = e
	}
	r.logged++
}

// Sequence returns the counts so far.
func (c *Comm) Sequence() Sequence {
	c.lane.mu.Lock()
	defer c.lane.mu.Unlock()
	return c.counts.Sequence
}

// Dump returns the recent operations of all groups on the device, for
// [flight.Analyze] or `segalloc hang`. It works during a hang, and after the end.
func (c *Comm) Dump() *flight.Dump {
	c.look()
	return c.lane.dump(c)
}

// dump makes no driver call.
func (r *recorder) dump(asker *Comm) *flight.Dump {
	host, _ := os.Hostname() // it only helps a reader
	d := &flight.Dump{Version: flight.Version, Host: host, PID: os.Getpid(), Device: r.device, Recorder: r.id}
	r.mu.Lock()
	d.Time, d.Dropped = time.Now(), r.logged-uint64(len(r.ring))
	oldest := d.Dropped % ringSize
	entries := slices.Concat(r.ring[oldest:], r.ring[:oldest])
	groups := append(slices.Clone(r.groups), asker)
	for _, e := range entries {
		groups = append(groups, e.work.comm)
	}
	var listed []*Comm
	for _, c := range groups {
		if !slices.Contains(listed, c) {
			listed, d.Groups = append(listed, c), append(d.Groups, c.describe())
		}
	}
	r.mu.Unlock()

	for i, c := range listed {
		if f := c.failure.Load(); f != nil {
			d.Groups[i].Failure = f.cause.Error()
		}
	}
	d.Ops = make([]flight.Op, len(entries))
	for i, e := range entries {
		d.Ops[i] = e.describe()
	}
	return d
}

// describe needs the recorder's lock.
func (c *Comm) describe() flight.Group {
	n := &c.counts
	return flight.Group{
		ID: c.id, Name: c.label, Rank: c.rank, Members: c.Members(), Unordered: c.unordered,
		Collectives: n.Collective, Sent: maps.Clone(n.sent), Received: maps.Clone(n.received), Closed: n.closed,
	}
}

func (e entry) describe() flight.Op {
	w := e.work
	op := flight.Op{
		Group: w.comm.id, Kind: e.kind.String(), Sequence: e.sequence, Turn: e.turn, Bytes: e.share, Pairs: e.pairs,
		Unregistered: e.unregistered, Step: e.step, Issued: w.issued(),
		State: [...]flight.State{flight.Launching, flight.Enqueued, flight.Finished, flight.Failed}[w.stage.Load()],
	}
	op.Duration, _ = w.Duration()
	if e.kind == 0 {
		op.Kind = flight.Own
	} else if w.recordedOn != nil && op.State == flight.Finished {
		op.State = flight.Captured
	}
	if e.kind.hasPeer() {
		op.Peer = &e.peer
	}
	if e.kind.reduces() {
		op.Type, op.Reduction = e.dataType.String(), e.reduction.String()
	}
	return op
}

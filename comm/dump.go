package comm

import (
	"os"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/internal/flightfile"
	"github.com/segalloc/segalloc/internal/oplog"
)

// Sequence counts what a rank has issued on a group. An operation's number is the count that includes it.
type Sequence struct {
	// Collective is the same on every rank after the same calls.
	Collective uint64
	// PointToPoint counts this rank's sends and receives.
	PointToPoint uint64
}

// Sequence returns the counts so far.
func (c *Comm) Sequence() Sequence { return Sequence(c.log.Counts()) }

// logOps enters w's operations in the device's recorder, which numbers them. It needs the attachment's lock.
func (c *Comm) logOps(w *Work, ops []checked, sameStep bool) {
	l := &c.launcher
	l.logged = l.logged[:0]
	for i := range ops {
		l.logged = append(l.logged, ops[i].forLog())
	}
	number, counts := c.log.Log(&w.status.Launch, sameStep, l.logged...)
	w.sequence = Sequence(counts)
	if len(ops) > 0 {
		w.setFirstOperation(ops[0].Kind, number)
	}
}

func (op *checked) forLog() oplog.Op {
	logged := oplog.Op{
		Counter: oplog.Collective, Peer: op.Peer, Share: op.share,
		Kind: uint8(op.Kind), DataType: uint8(op.Type), Reduction: uint8(op.Reduction),
	}
	switch op.Kind {
	case Send:
		logged.Counter = oplog.Send
	case Recv:
		logged.Counter = oplog.Receive
	case Permute:
		logged.Pairs = describePairs(op.Pairs)
	case AllReduce, AllGather, ReduceScatter:
		logged.Unregistered = op.share > 0 && (!op.send.Registered || !op.recv.Registered)
	case Broadcast:
		logged.Unregistered = op.share > 0 && !op.recv.Registered
	case Reduce:
		logged.Unregistered = op.share > 0 && !op.send.Registered
	case Barrier:
		logged.Share = 0
	}
	return logged
}

// Dump returns the recent operations of all groups on the device, for
// [flight.Analyze] or `segalloc hang`. It works during a hang, and after the end.
func (c *Comm) Dump() *flight.Dump {
	c.reapBriefly()
	return c.recentOperations()
}

// recentOperations makes no driver call.
func (c *Comm) recentOperations() *flight.Dump {
	record := c.log.Record()
	host, _ := os.Hostname() // The name only helps a reader.
	d := &flight.Dump{
		Version: flight.Version, Host: host, PID: os.Getpid(), Device: c.alloc.Device().Info().String(),
		Recorder: record.RecorderID, Time: record.Time, Dropped: record.Dropped, Ops: make([]flight.Op, len(record.Entries)),
	}
	for _, g := range record.Groups {
		d.Groups = append(d.Groups, flight.Group{
			ID: g.ID, Name: g.Name, Rank: g.Rank, Members: g.Members, Unordered: g.Unordered,
			Collectives: g.Collective, Sent: g.Sent, Received: g.Received, Closed: g.Closed, Failure: g.Failure,
		})
	}
	for i, e := range record.Entries {
		d.Ops[i] = describeEntry(e)
	}
	return d
}

func describeEntry(e oplog.Entry) flight.Op {
	kind, stage := Kind(e.Kind), e.Launch.Stage()
	op := flight.Op{
		Group: e.Group.ID(), Kind: kind.String(), Sequence: e.Sequence, Turn: e.Turn, Bytes: e.Share, Pairs: e.Pairs,
		Unregistered: e.Unregistered, Step: e.Step, Issued: e.Launch.Issued,
		State: [...]flight.State{flight.Launching, flight.Enqueued, flight.Finished, flight.Failed}[stage],
	}
	if stage == oplog.Finished {
		op.Duration = max(e.Launch.Duration, 0)
	}
	if e.Counter == oplog.Uncounted {
		op.Kind = flight.Own
	} else if e.Launch.Captured && stage == oplog.Finished {
		op.State = flight.Captured
	}
	if kind.hasPeer() {
		op.Peer = &e.Peer
	}
	if kind.reduces() {
		op.Type, op.Reduction = DataType(e.DataType).String(), Reduction(e.Reduction).String()
	}
	return op
}

// writeDump returns the file's path, or nothing if it could not be written in time.
func (c *Comm) writeDump(d *flight.Dump) string {
	path, err := flightfile.Save(c.dumpDir, flightfile.Group{ID: c.id, Member: c.members[c.rank], Born: c.born}, d, noticeWait)
	if err != nil {
		c.alloc.Logger().Error("cannot write a dump, or remove old ones", "communicator", c.name, "error", err)
	}
	return path
}

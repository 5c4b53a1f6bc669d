package torchdump

import (
	"cmp"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
)

// call is a collective, a send or a receive of one rank. A collective may stand for several entries.
type call struct {
	*entry
	op      flight.Op
	batched bool
	// doubtful says that the call may have ended without succeeding.
	doubtful bool
	// omitted says that it cannot be matched with the calls of other ranks.
	omitted bool
}

func (c *call) open() bool { return c.op.State != flight.Finished }

// needsAllRanks reports whether the call is a collective that can end on a rank only after all ranks have run it.
func (c *call) needsAllRanks() bool {
	return c.kind == barrier || c.op.Bytes > 0 && (c.kind == allReduce || c.kind == allGather || c.kind == reduceScatter)
}

// process is what one file says of its rank.
type process struct {
	*File
	rank  int
	calls []*call
	// whole says that the file has every entry since the process began.
	whole bool
	// unfinishedOnly says that it has no entry that completed, so it may have been written with onlyActive.
	unfinishedOnly bool
	last           time.Time        // the latest time in it
	parts          map[string]*part // by the group's name
	first          []*call          // the first batch that has not finished
}

func newProcess(f *File, rank int) *process {
	p := &process{File: f, rank: rank, parts: map[string]*part{}}
	p.unfinishedOnly = !slices.ContainsFunc(f.entries, func(e entry) bool { return e.progress == completed || e.retired })
	if n := len(f.entries); n == 0 {
		p.whole = len(f.statuses) == 0
	} else {
		p.whole = f.entries[n-1].id == uint64(n-1) && !p.unfinishedOnly
	}
	for _, e := range f.entries {
		if e.created.After(p.last) {
			p.last = e.created
		}
	}
	return p
}

// batches returns the entries in runs that were launched together. Most runs are of one entry.
// It leaves out the entries of a group that was destroyed, if a later one has its name.
func (p *process) batches() (batches [][]*entry) {
	newest := map[string]int64{}
	for _, e := range p.entries {
		newest[e.group] = e.groupID
	}
	unclosed := map[string]int{} // by group; another thread may use another group in the middle of a batch
	for place := range p.entries {
		e := &p.entries[place]
		if e.groupID != newest[e.group] {
			continue
		}
		i, ok := unclosed[e.group]
		if !ok || !batches[i][len(batches[i])-1].precedes(e) {
			i = len(batches)
			batches = append(batches, nil)
			unclosed[e.group] = i
		}
		batches[i] = append(batches[i], e)
	}
	return batches
}

// precedes reports whether e is in one batch with the next entry of its group.
func (e *entry) precedes(next *entry) bool {
	sameCounts := e.collectives == next.collectives && e.transfers == next.transfers
	return !e.closing && sameCounts && (next.closing || e.transfer() == next.transfer())
}

// makeCalls turns the entries into calls, and finds their states. timed says whether the recorder sees calls start.
func (p *process) makeCalls(timed bool) {
	batches := p.batches()
	ends := newEndings(p, batches)
	for i, batch := range batches {
		last := batch[len(batch)-1]
		state := ends.state(batch, timed)
		members := batch
		if last.closing {
			members = batch[:len(batch)-1]
		}
		// The ring may have lost the first parts of its first batch.
		cut := i == 0 && batch[0].id > 0 && !p.unfinishedOnly && last.closing
		var collective *call
		for _, e := range members {
			if collective != nil && !e.transfer() {
				collective.inputs.merge(e.inputs)
				collective.outputs.merge(e.outputs)
				continue
			}
			c := &call{entry: e, batched: len(batch) > 1, omitted: cut && !e.transfer()}
			c.op = flight.Op{Step: uint64(i), State: state, Issued: e.created, Site: e.site}
			c.doubtful = !c.open() && last.doubtful()
			if !e.transfer() {
				collective = c
				if len(members) > 1 || e.part {
					c.entry = new(*e) // the parts are summed up in it, and the file must not change
				}
			}
			p.calls = append(p.calls, c)
		}
		if len(members) == 0 && last.kind != coalesced { // older formats have no entries for the parts
			op := flight.Op{Step: uint64(i), State: state, Issued: last.created, Site: last.site}
			p.calls = append(p.calls, &call{entry: last, op: op, omitted: cut})
		}
		if collective != nil && collective.part {
			collective.kind = wholeOf[collective.kind]
		}
	}
	for _, c := range p.calls {
		c.op.Kind = c.kind
		c.op.Bytes, c.op.Type = c.share()
	}
}

// findFirst must be called again when states have changed.
func (p *process) findFirst() {
	p.first = nil
	for _, c := range p.calls {
		if c.open() && (p.first == nil || c.op.Step == p.first[0].op.Step) {
			p.first = append(p.first, c)
		}
	}
}

// atFront reports whether no earlier call of the process is unfinished.
func (p *process) atFront(c *call) bool { return c.open() && c.op.Step == p.first[0].op.Step }

// wholeOf gives the uneven collective that is made of calls of a kind.
var wholeOf = map[string]string{broadcast: allGather, reduce: reduceScatter}

// doubtful takes an entry that has ended. Gloo retires a call that fails like any other. An abort ends
// the kernels that were waiting. And the end of an uneven collective can be recorded before its kernel has run.
func (e *entry) doubtful() bool {
	const longWait = 10 * time.Second
	waited := e.ended.Sub(e.created)
	return e.progress != completed || e.closing || waited > longWait || e.timeout > 0 && waited > e.timeout/2
}

// endings is what a file shows of how far each of its groups has got, by the groups' names.
type endings struct {
	*process
	// completed is the last collective that has completed. Those of a group run in order.
	completed map[string]uint64
	// batching holds the groups that are seen to batch their transfers.
	batching map[string]bool
	// watched says that the recorder sees calls complete. If not, it only retires them.
	watched bool
}

func newEndings(p *process, batches [][]*entry) endings {
	ends := endings{process: p, completed: map[string]uint64{}, batching: map[string]bool{}}
	for _, batch := range batches {
		first, last := batch[0], batch[len(batch)-1]
		ends.watched = ends.watched || last.progress == completed
		if !first.transfer() && first.kind != coalesced && last.progress == completed {
			ends.completed[first.group] = first.collectives
		}
		if first.transfer() && (len(batch) > 1 || int64(first.transfers) == p.statuses[first.groupID].completed) {
			ends.batching[first.group] = true
		}
	}
	return ends
}

func (ends endings) state(batch []*entry, timed bool) flight.State {
	first, last := batch[0], batch[len(batch)-1]
	switch {
	case last.progress == completed, !first.transfer() && first.collectives < ends.completed[first.group]:
		return flight.Finished
	case last.retired && ends.watched:
		return flight.Failed
	case last.retired, ends.closedUnseen(batch):
		return flight.Finished
	case !last.closing && (len(batch) > 1 || last.part):
		return flight.Launching
	case timed && last.progress == scheduled:
		return flight.Queued
	}
	return flight.Enqueued
}

// closedUnseen reports whether a batch has finished, though the file lacks its closing entry.
// With onlyActive that entry is left out once it has completed, and the others stay.
func (ends endings) closedUnseen(batch []*entry) bool {
	last := batch[len(batch)-1]
	if !ends.unfinishedOnly || last.closing {
		return false
	}
	if _, found := slices.BinarySearchFunc(ends.entries, last.id+1, compareID); found {
		return false
	}
	seen, number := ends.statuses[last.groupID], int64(last.collectives)
	if last.transfer() {
		number = int64(last.transfers)
	}
	if seen.enqueued == number {
		return seen.completed == number
	}
	if last.transfer() {
		return ends.batching[last.group]
	}
	return len(batch) > 1 || last.part
}

func compareID(e entry, id uint64) int { return cmp.Compare(e.id, id) }

package torchdump

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// ErrNoCalls means that the files of a job cannot show whether it hung, as none records a call.
var ErrNoCalls = errors.New("the dumps hold no calls; set TORCH_FR_BUFFER_SIZE, and dump with includeCollectives")

// Convert turns the files of one job into a dump for each rank. The notes say what it left out, and are safe to print.
// It fails if it can tell the rank of no file, or with [ErrNoCalls].
func Convert(files ...*File) (dumps []*flight.Dump, notes []string, err error) {
	if slices.Contains(files, nil) {
		return nil, nil, fmt.Errorf("torchdump: %w: a file is nil", device.ErrInvalid)
	}
	if len(files) == 0 {
		return nil, nil, nil
	}
	if silent(files) {
		return nil, nil, ErrNoCalls
	}
	files = slices.SortedStableFunc(slices.Values(files), func(a, b *File) int { return cmp.Compare(a.path, b.path) })
	c := &converter{memberships: memberships{}, ids: map[string]int{}, dumps: map[int]*flight.Dump{}}
	// PyTorch has one recorder for Gloo, and another for NCCL or its like.
	recorders := map[bool][]*process{}
	for i, rank := range findRanks(files, c.memberships) {
		if f := files[i]; rank < 0 {
			c.note("%s is left out: its name does not end in the number of a rank of its groups, as nccl_trace_rank_3 does", f.path)
		} else {
			recorders[f.gloo()] = append(recorders[f.gloo()], newProcess(f, rank))
		}
	}
	if len(recorders) == 0 {
		return nil, nil, errors.New(c.notes[0])
	}
	for _, gloo := range []bool{false, true} {
		c.convert(c.newest(recorders[gloo]))
	}
	for _, rank := range slices.Sorted(maps.Keys(c.dumps)) {
		dumps = append(dumps, c.dumps[rank])
	}
	return dumps, c.notes, nil
}

// silent reports whether the files lack entries that they should have. With onlyActive, those of an idle job have none.
func silent(files []*File) bool {
	used, waiting := false, false
	for _, f := range files {
		if len(f.entries) > 0 {
			return false
		}
		for _, s := range f.statuses {
			used = true
			waiting = waiting || s.enqueued != s.completed
		}
	}
	return waiting || !used
}

func (f *File) gloo() bool {
	if len(f.entries) > 0 {
		return f.entries[0].gloo
	}
	return len(f.configs) == 1 && f.configs[0].name == ""
}

type converter struct {
	memberships memberships
	ids         map[string]int // how many groups have had each name
	dumps       map[int]*flight.Dump
	notes       []string
}

// newID returns a group's name, with a number added if another group has that name.
func (c *converter) newID(name string) string {
	id := name
	for c.ids[id] > 0 {
		c.ids[name]++
		id = name + "/" + strconv.Itoa(c.ids[name])
	}
	c.ids[id]++
	return id
}

func (c *converter) note(format string, args ...any) {
	c.notes = append(c.notes, textfmt.Printable(fmt.Sprintf(format, args...)))
}

// newest keeps one file of each rank: the last written, or else the one that says most.
func (c *converter) newest(all []*process) (kept []*process) {
	sites := func(p *process) int {
		if slices.ContainsFunc(p.entries, func(e entry) bool { return e.site != "" }) {
			return 1
		}
		return 0
	}
	slices.SortStableFunc(all, func(a, b *process) int {
		if a.rank != b.rank {
			return a.rank - b.rank
		}
		return cmp.Or(b.last.Compare(a.last), len(b.entries)-len(a.entries), sites(b)-sites(a))
	})
	for _, p := range all {
		if n := len(kept); n > 0 && kept[n-1].rank == p.rank {
			c.note("%s is left out: %s is also of rank %d, and is no older", p.path, kept[n-1].path, p.rank)
		} else {
			kept = append(kept, p)
		}
	}
	return kept
}

// convert adds the dumps of one recorder's processes.
func (c *converter) convert(processes []*process) {
	j := newJob(c, processes)
	if stale := j.stale(); len(stale) > 0 {
		var current []*process
		for _, p := range processes {
			if stale[p] {
				c.note("%s is left out: it was written long before the others, or in another run", p.path)
			} else {
				current = append(current, newProcess(p.File, p.rank))
			}
		}
		j = newJob(c, current)
	}
	j.reconcile()
	for _, g := range j.groups {
		g.id = c.newID(cmp.Or(g.name, "unnamed"))
		g.sizeAllToAlls()
	}
	j.matchTransfers()
	if slices.ContainsFunc(j.processes, (*process).hidesTransfers) {
		c.note("Gloo does not record sends and receives, and this job has some: a rank may be waiting in one")
	}
	for _, p := range j.processes {
		c.add(p.rank, p.dump())
	}
}

// hidesTransfers reports whether the process has used Gloo's sends or receives, which only pg_status counts.
func (p *process) hidesTransfers() bool {
	for _, part := range p.parts {
		if p.gloo() && len(part.calls) > 0 && p.statuses[part.calls[0].groupID].enqueued > int64(part.issued) {
			return true
		}
	}
	return false
}

func (p *process) dump() *flight.Dump {
	d := &flight.Dump{
		Version: flight.Version, Recorder: "PyTorch rank " + strconv.Itoa(p.rank), Source: cmp.Or(p.path, "-"), Overlapping: true,
		Incomplete: !p.whole, Unrecorded: "the making of a group or of its communicator",
	}
	if p.hidesTransfers() {
		d.Unrecorded += ", or one of Gloo's sends and receives"
	}
	for _, name := range slices.Sorted(maps.Keys(p.parts)) {
		part := p.parts[name]
		g := flight.Group{
			ID: part.group.id, Name: part.group.description, Rank: part.place, Members: part.group.members.ranks,
			Collectives: part.issued, Sent: part.sent, Received: part.received,
		}
		if !part.gaveUp.IsZero() {
			g.Failure = "timed out"
			d.Time = part.gaveUp
		}
		d.Groups = append(d.Groups, g)
	}
	d.Ops = make([]flight.Op, 0, len(p.calls))
	for _, c := range p.calls {
		if !c.omitted {
			c.op.Group = p.parts[c.group].group.id
			d.Ops = append(d.Ops, c.op)
		}
	}
	return d
}

// add joins a dump to the one from the rank's other recorder, so that a wait in Gloo explains an absence from NCCL.
func (c *converter) add(rank int, d *flight.Dump) {
	other := c.dumps[rank]
	c.dumps[rank] = d
	if other == nil {
		return
	}
	d.Source = other.Source + " and " + d.Source
	d.Incomplete = d.Incomplete || other.Incomplete
	d.Groups = append(d.Groups, other.Groups...)
	ops := slices.Concat(d.Ops, other.Ops)
	slices.SortStableFunc(ops, func(a, b flight.Op) int { return a.Issued.Compare(b.Issued) })
	d.Ops = slices.Clone(ops)
	for i := 1; i < len(ops); i++ {
		d.Ops[i].Step = d.Ops[i-1].Step
		if ops[i].Step != ops[i-1].Step || ops[i].Group != ops[i-1].Group {
			d.Ops[i].Step++
		}
	}
}

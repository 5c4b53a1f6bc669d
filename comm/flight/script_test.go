package flight_test

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/device"
)

var epoch = time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)

// groups gives each group's members. Those whose names begin with "u" are unordered.
type groups map[string][]int

// record runs one rank's script, and returns its dumps: one for each "dump", and one at
// the end unless the last word is "dump". A script of "-" leaves none. Its words are:
//
//	a:kind      an operation of group a, which finished
//	a:kind?     which is enqueued; ! is launching, # failed and ~ captured
//	a:kind@1    with a root or a peer; /8 gives its bytes, and =f16, =max or =unregistered the rest
//	+a:kind     in the step of the one before
//	fail:a      the group fails; close:a closes it
//	end:a       the group's unfinished operations finish; abort:a fails them, and the group
//	drop:2      the ring loses two operations
//	t:60        the time is 60 s
func record(all groups, rank int, script string) (dumps []*flight.Dump) {
	if script == "-" {
		return nil
	}
	r := recorder{Dump: flight.Dump{
		Version: flight.Version, Time: epoch, Host: "node", PID: 100 + rank, Device: "cuda:0", Recorder: fmt.Sprint("r", rank),
	}}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if i := slices.Index(all[name], rank); i >= 0 {
			r.Groups = append(r.Groups, flight.Group{ID: "id-" + name, Name: name, Rank: i, Members: all[name], Unordered: name[0] == 'u'})
		}
	}
	words := strings.Fields(strings.TrimSuffix(script, "dump") + " dump")
	for _, word := range words {
		switch verb, arg, _ := strings.Cut(word, ":"); verb {
		case "dump":
			d := r.Dump
			d.Groups, d.Ops = slices.Clone(d.Groups), slices.Clone(d.Ops)
			for i, g := range d.Groups {
				d.Groups[i].Sent, d.Groups[i].Received = maps.Clone(g.Sent), maps.Clone(g.Received)
			}
			dumps = append(dumps, &d)
		case "t":
			r.Time = epoch.Add(time.Duration(number(arg)) * time.Second)
		case "drop":
			r.Ops, r.Dropped = r.Ops[number(arg):], r.Dropped+uint64(number(arg))
		case "close":
			r.group(arg).Closed = true
		case "fail":
			r.group(arg).Failure = "timed out"
		case "abort":
			r.group(arg).Failure = "timed out"
			r.setState(arg, flight.Failed)
		case "end":
			r.setState(arg, flight.Finished)
		default:
			r.issue(verb, arg)
		}
	}
	return dumps
}

type recorder struct {
	flight.Dump
	step uint64
	p2p  uint64
}

func number(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		panic(err)
	}
	return n
}

func (r *recorder) group(name string) *flight.Group {
	return &r.Groups[slices.IndexFunc(r.Groups, func(g flight.Group) bool { return g.Name == name })]
}

func (r *recorder) setState(name string, state flight.State) {
	for i, op := range r.Ops {
		if op.Group == "id-"+name && op.State != flight.Finished {
			r.Ops[i].State = state
		}
	}
}

func (r *recorder) issue(name, text string) {
	name, sameStep := strings.CutPrefix(name, "+")
	if !sameStep {
		r.step++
	}
	g := r.group(name)
	op := flight.Op{Group: g.ID, Bytes: device.KiB, Type: "f32", Step: r.step, State: flight.Finished, Issued: r.Time}
	if i := strings.IndexByte("?!#~", text[len(text)-1]); i >= 0 {
		op.State, text = []flight.State{flight.Enqueued, flight.Launching, flight.Failed, flight.Captured}[i], text[:len(text)-1]
	}
	text, extra, _ := strings.Cut(text, "=")
	switch {
	case extra == "unregistered":
		op.Unregistered = true
	case extra == "max":
		op.Reduction = extra
	case strings.Contains(extra, ">"):
		op.Pairs = extra
	case extra != "":
		op.Type = extra
	}
	text, size, sized := strings.Cut(text, "/")
	if sized {
		op.Bytes = device.Size(number(size))
	}
	kind, peer, rooted := strings.Cut(text, "@")
	if op.Kind = kind; rooted {
		op.Peer = new(number(peer))
	}
	turn := func(counts *map[int]uint64) {
		if *counts == nil {
			*counts = map[int]uint64{}
		}
		(*counts)[*op.Peer]++
		r.p2p++
		op.Sequence, op.Turn = r.p2p, (*counts)[*op.Peer]
	}
	switch kind {
	case flight.Own:
	case flight.Send:
		turn(&g.Sent)
	case flight.Recv:
		turn(&g.Received)
	default:
		g.Collectives++
		op.Sequence = g.Collectives
	}
	r.Ops = append(r.Ops, op)
}

// run records a script for each rank of the job.
func run(all groups, scripts ...string) (dumps []*flight.Dump) {
	for rank, script := range scripts {
		dumps = append(dumps, record(all, rank, script)...)
	}
	return dumps
}

// summary gives each finding as in "absent a#2 [1] skipped", with a consequence in brackets.
func summary(r flight.Report) string {
	var parts []string
	for _, f := range r.Findings {
		text := fmt.Sprintf("%s %s#%d %v", f.Kind, f.GroupName, f.Sequence, f.Suspects)
		if f.Skipped {
			text += " skipped"
		}
		if f.Consequence {
			text = "(" + text + ")"
		}
		parts = append(parts, text)
	}
	return strings.Join(parts, "; ")
}

package torchdump

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/segalloc/segalloc/comm/flight"
)

// The kinds of collective that get a treatment of their own.
const (
	allGather     = "all-gather"
	allReduce     = "all-reduce"
	allToAll      = "all-to-all"
	barrier       = "barrier"
	broadcast     = "broadcast"
	coalesced     = "coalesced"
	gather        = "gather"
	reduce        = "reduce"
	reduceScatter = "reduce-scatter"
	scatter       = "scatter"
)

// kinds gives one name to the calls that can meet in one collective. Its keys are in lower case, without underscores.
var kinds = map[string]string{
	"allreduce":                    allReduce,
	"allreducecoalesced":           allReduce,
	"sparseallreduce":              allReduce,
	"allreducebarrier":             barrier,
	"allgather":                    allGather,
	"allgatherbase":                allGather,
	"allgathersingle":              allGather,
	"allgatherintotensorcoalesced": allGather,
	"allgathercoalesced":           allGather,
	"reducescatter":                reduceScatter,
	"reducescatterbase":            reduceScatter,
	"reducescattersingle":          reduceScatter,
	"reducescattertensorcoalesced": reduceScatter,
	"reducescattercoalesced":       reduceScatter,
	"alltoall":                     allToAll,
	"alltoallsingle":               allToAll,
	"alltoallvsingle":              allToAll,
	"broadcastoop":                 broadcast,
	"reduceoop":                    reduce,
	"recvanysource":                flight.Recv,
}

// title is what a profiling_name says, such as "nccl:all_reduce" or "nccl:recv 3<-0".
type title struct {
	gloo bool
	kind string
	// self and peer are the ends of a transfer, as ranks of the group. They are -1 if the title has none.
	self, peer int
	// part says that the call is only made as a part of an uneven all-gather or reduce-scatter.
	part bool
	// closing says that the entry ends a batch. It has the batch's state, and the entries before it never get one.
	closing bool
}

func parseTitle(text string) (title, error) {
	backend, call, found := strings.Cut(strings.TrimSpace(text), ":")
	name, ends, _ := strings.Cut(call, " ")
	if !found || !isIdentifier(name) {
		return title{}, fmt.Errorf("%s is not like \"nccl:all_reduce\"", quoted(text))
	}
	t := title{
		gloo:    backend == "gloo",
		kind:    kinds[strings.ToLower(strings.ReplaceAll(name, "_", ""))],
		self:    -1,
		peer:    -1,
		closing: name == coalesced || name == "ALLGATHER_coalesced" || name == "REDUCE_SCATTER_coalesced",
	}
	t.part = name == "_broadcast_oop" || name == "_reduce_oop"
	if t.kind == "" {
		t.kind = strings.ReplaceAll(name, "_", "-")
	}
	if !t.transfer() || ends == "" {
		return t, nil
	}
	arrow := "->"
	if t.kind == flight.Recv {
		arrow = "<-"
	}
	self, peer, _ := strings.Cut(ends, arrow)
	var selfErr, peerErr error
	t.self, selfErr = strconv.Atoi(self)
	t.peer, peerErr = strconv.Atoi(peer)
	if selfErr != nil || peerErr != nil || t.self < 0 || t.peer < 0 {
		return title{}, fmt.Errorf("%s does not name two ranks", quoted(text))
	}
	return t, nil
}

// isIdentifier reports whether a name is one that C++ could have, as those of calls and types are.
func isIdentifier(name string) bool {
	return name != "" && !strings.ContainsFunc(name, func(r rune) bool {
		return r > unicode.MaxASCII || r != '_' && !unicode.IsLetter(r) && !unicode.IsDigit(r)
	})
}

func (t title) transfer() bool { return t.kind == flight.Send || t.kind == flight.Recv }

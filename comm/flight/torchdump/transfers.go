package torchdump

import (
	"maps"
	"slices"

	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// link is the sends from one rank of a group to another, and their receives.
type link struct{ sender, receiver end }

// end is one rank's side of a link.
type end struct {
	part  *part // nil if the rank has no file
	calls []*call
}

// finished counts the calls before the first that is unfinished.
func (e *end) finished() int {
	if i := slices.IndexFunc(e.calls, (*call).open); i >= 0 {
		return i
	}
	return len(e.calls)
}

// exact reports whether the files have all the link's calls, so that they can be paired by counting.
func (l *link) exact() bool {
	return (l.sender.part == nil || l.sender.part.whole) && (l.receiver.part == nil || l.receiver.part.whole)
}

// ends returns the end that a call is at, and the other.
func (l *link) ends(c *call) (own, other *end) {
	if c.kind == flight.Send {
		return &l.sender, &l.receiver
	}
	return &l.receiver, &l.sender
}

// matchTransfers gives each send and receive its turn. PyTorch counts a rank's transfers with all peers together.
func (j *job) matchTransfers() {
	var links []*link
	linkOf := map[*call]*link{}
	unplaced := map[int]bool{}
	for _, g := range j.groups {
		byPlace := map[int]*part{}
		for _, p := range g.parts {
			byPlace[p.place] = p
		}
		byRoute := map[[2]int]*link{}
		for _, p := range g.parts {
			for _, c := range p.calls {
				if !c.transfer() {
					continue
				}
				peer, known := p.peerOf(c)
				if !known {
					c.omitted = true
					unplaced[p.rank] = true
					continue
				}
				c.op.Peer = &peer
				route := [2]int{p.place, peer}
				if c.kind == flight.Recv {
					route = [2]int{peer, p.place}
				}
				if byRoute[route] == nil {
					byRoute[route] = &link{end{part: byPlace[route[0]]}, end{part: byPlace[route[1]]}}
					links = append(links, byRoute[route])
				}
				linkOf[c] = byRoute[route]
				own, _ := linkOf[c].ends(c)
				own.calls = append(own.calls, c)
			}
		}
	}
	if len(unplaced) > 0 {
		j.note("transfers of %s are left out, as their peers are not known", textfmt.Ranks(slices.Collect(maps.Keys(unplaced))))
	}
	var delivered []*call
	for _, p := range j.processes {
		delivered = append(delivered, p.delivered(linkOf)...)
	}
	for _, c := range delivered {
		c.op.State = flight.Finished
	}
	for _, l := range links {
		l.number()
	}
}

// peerOf returns the other end of a transfer, as a rank of the group.
func (p *part) peerOf(c *call) (peer int, known bool) {
	size := len(p.group.members.ranks)
	if c.peer < 0 {
		return 1 - p.place, size == 2
	}
	return c.peer, c.self == p.place && c.peer < size
}

// number counts from the first calls if it can. If not, it pairs the first unfinished send with the first unfinished receive.
func (l *link) number() {
	sent, received := 0, 0 // before the first that the files have
	if !l.exact() {
		sends, receives := l.sender.finished(), l.receiver.finished()
		sent = max(receives-sends, 0)
		received = max(sends-receives, 0)
		l.forgetSizes(sends, receives)
	}
	for i, c := range l.sender.calls {
		c.op.Turn = uint64(sent + i + 1)
	}
	for i, c := range l.receiver.calls {
		c.op.Turn = uint64(received + i + 1)
	}
	if from, to := l.sender.part, l.receiver.part; from != nil && to != nil {
		from.sent[to.place] = uint64(sent + len(l.sender.calls))
		to.received[from.place] = uint64(received + len(l.receiver.calls))
	}
}

// forgetSizes keeps the sizes of a guessed pairing from being compared. It may be off,
// as a small send ends before its receive is issued, unless both ranks wait in these very calls.
func (l *link) forgetSizes(send, receive int) {
	waitsIn := func(e *end, i int) bool { return i < len(e.calls) && !e.calls[i].batched && e.part.atFront(e.calls[i]) }
	sure := waitsIn(&l.sender, send) && waitsIn(&l.receiver, receive)
	for i, c := range l.sender.calls {
		if !sure || i != send {
			c.op.Bytes = 0
		}
	}
	for i, c := range l.receiver.calls {
		if !sure || i != receive {
			c.op.Bytes = 0
		}
	}
}

// suspicion is how likely a peer is to be what a batch waits for.
type suspicion int

const (
	cleared  suspicion = iota // it is in its side of the transfer, or has finished one with the same number
	possible                  // it has no unfinished side of the transfer, and waits in something else
	likely                    // it waits in nothing, has no file, or has its side queued behind something else
)

// delivered returns the transfers of the process's stuck batch that their peers seem to have finished.
// A batch ends as a whole, so one peer that is missing leaves all its transfers unfinished.
func (p *process) delivered(linkOf map[*call]*link) (delivered []*call) {
	suspicions := map[*link]suspicion{}
	highest := cleared
	var unanswered []*call
	for _, c := range p.first {
		l := linkOf[c]
		if l == nil {
			continue
		}
		_, other := l.ends(c)
		if _, seen := suspicions[l]; !seen {
			suspicions[l] = other.suspicion(c)
			highest = max(highest, suspicions[l])
		}
		if !l.exact() && other.part != nil && (len(other.calls) == 0 || !other.calls[len(other.calls)-1].open()) {
			unanswered = append(unanswered, c)
		}
	}
	for _, c := range unanswered {
		if suspicions[linkOf[c]] < highest {
			delivered = append(delivered, c)
		}
	}
	return delivered
}

func (e *end) suspicion(of *call) suspicion {
	finished := e.finished()
	switch {
	case e.part == nil:
		return likely
	case finished < len(e.calls) && e.part.atFront(e.calls[finished]):
		return cleared
	case finished < len(e.calls):
		return likely
	case finished > 0 && of.transfers > 0 && e.calls[finished-1].transfers == of.transfers:
		return cleared
	case len(e.part.first) == 0:
		return likely
	}
	return possible
}

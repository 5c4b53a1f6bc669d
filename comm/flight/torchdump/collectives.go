package torchdump

import (
	"math"
	"slices"

	"github.com/segalloc/segalloc/device"
)

// number gives the group's collectives their sequence numbers, and finds how many each rank has issued.
func (g *group) number(statuses map[*part]status) {
	var shift uint64 // the recorders of some backends count from 0
	for _, p := range g.parts {
		if slices.ContainsFunc(p.calls, func(c *call) bool { return !c.transfer() && c.collectives == 0 }) {
			shift = 1
		}
	}
	drifted, whole := false, true
	for _, p := range g.parts {
		drifted = p.number(shift) || drifted
		whole = whole && p.whole
	}
	if drifted && !whole {
		g.numberUnfinished()
		return
	}
	g.countUnseen(statuses)
}

// number reports whether some transfers were counted as collectives. Up to PyTorch 2.5 each batch was.
func (p *part) number(shift uint64) (drifted bool) {
	var drift uint64
	previous := &call{entry: &entry{}}
	previous.op.Step = math.MaxUint64
	for _, c := range p.calls {
		if c.transfer() && c.op.Step != previous.op.Step && c.transfers == previous.transfers && c.collectives > previous.collectives {
			drift++
		}
		previous = c
		sequence := c.collectives + shift - min(drift, c.collectives)
		if !c.transfer() && sequence <= p.issued {
			c.omitted = true // its number is taken, so it cannot be compared
		}
		p.issued = max(p.issued, sequence)
		if !c.transfer() && !c.omitted {
			c.op.Sequence = sequence
			p.collectives = append(p.collectives, c)
		}
	}
	return drift > 0
}

// numberUnfinished is for a group whose ranks' numbers cannot be compared. It takes
// the first unfinished collective of each rank to be the same, and omits those before.
func (g *group) numberUnfinished() {
	finished := g.mostFinished()
	for _, p := range g.parts {
		before := p.finished()
		p.issued = finished
		for _, c := range p.collectives {
			c.omitted = c.op.Sequence <= before
			if !c.omitted {
				p.issued++
				c.op.Sequence = p.issued
			}
		}
		p.collectives = slices.DeleteFunc(p.collectives, func(c *call) bool { return c.omitted })
	}
}

// counted reports whether the part's entries show how many collectives it has issued.
// They do not if the last has finished, and the file has left it out or the ring has lost it.
func (p *part) counted() bool {
	if p.unfinishedOnly && !p.whole {
		return len(p.collectives) > 0 && p.collectives[len(p.collectives)-1].open()
	}
	return p.whole || len(p.calls) > 0
}

// countUnseen takes the counts that entries do not show from pg_status. Where
// that cannot be used, the rank is taken to have issued what another has finished.
func (g *group) countUnseen(statuses map[*part]status) {
	var finished, issued []uint64
	for _, p := range g.parts {
		if p.counted() {
			finished = append(finished, p.finished())
			issued = append(issued, p.issued)
		}
	}
	// A count outside these is of another group. Only the root of a broadcast or its like gets ahead, and not far.
	const ahead = 64
	var least, most, mostFinished uint64 = 0, math.MaxUint64, 0
	if len(issued) > 0 {
		least = slices.Min(finished)
		most = slices.Max(issued) + ahead
		mostFinished = slices.Max(finished)
	}
	var unknown []*part
	for _, p := range g.parts {
		s, found := statuses[p]
		enqueued := uint64(max(s.enqueued, 0))
		switch {
		case p.counted():
		case found && !g.transfers && !p.gloo() && least <= enqueued && enqueued <= most:
			p.issued = max(p.issued, enqueued)
			mostFinished = max(mostFinished, p.issued)
		default:
			unknown = append(unknown, p)
			mostFinished = max(mostFinished, p.issued)
		}
	}
	for _, p := range unknown {
		p.issued = mostFinished
	}
}

// sizeAllToAlls leaves an all-to-all its sizes, which are then compared, only where they explain a hang.
// Its ranks may rightly send and receive different amounts.
func (g *group) sizeAllToAlls() {
	bySequence := map[uint64][]*call{}
	fronts := map[uint64]int{}
	for _, p := range g.parts {
		for _, c := range p.collectives {
			if c.kind == allToAll {
				bySequence[c.op.Sequence] = append(bySequence[c.op.Sequence], c)
				if p.atFront(c) {
					fronts[c.op.Sequence]++
				}
			}
		}
	}
	for sequence, calls := range bySequence {
		stuck := len(calls) == len(g.members.ranks) && fronts[sequence] > 0
		compared := stuck && (unbalanced(calls) || fronts[sequence] == len(calls) && mostlyEven(calls))
		dataType := ""
		for _, c := range calls {
			if c.op.Type != "" {
				dataType = c.op.Type
			}
		}
		for _, c := range calls {
			if c.op.Type == "" { // it sends nothing
				c.op.Type = dataType
			}
			if compared {
				c.op.Received = c.outputs.total
			} else {
				c.op.Bytes = 0
			}
		}
	}
}

// unbalanced reports whether the ranks of an all-to-all expect more or less than they send, in all.
func unbalanced(calls []*call) bool {
	var surplus device.Size
	for _, c := range calls {
		surplus += c.inputs.total - c.outputs.total
	}
	return surplus != 0
}

// mostlyEven reports whether an all-to-all seems to be of equal shares: each
// rank receives as much as it sends, and for most ranks that is the same.
func mostlyEven(calls []*call) bool {
	counts := map[device.Size]int{}
	most := 0
	for _, c := range calls {
		if c.inputs.total != c.outputs.total {
			return false
		}
		counts[c.inputs.total]++
		most = max(most, counts[c.inputs.total])
	}
	return 2*most > len(calls)
}

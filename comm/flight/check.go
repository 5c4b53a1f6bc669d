package flight

import (
	"errors"
	"fmt"
	"math"
	"slices"
)

// check finds what would mislead the analysis, or send it out of range.
func (d *Dump) check() error {
	if d.Recorder == "" {
		return errors.New("it has no recorder")
	}
	if d.Dropped > math.MaxInt64 {
		return fmt.Errorf("it cannot have dropped %d operations", d.Dropped)
	}
	sizes := make(map[string]int, len(d.Groups))
	for i, g := range d.Groups {
		switch {
		case g.ID == "":
			return fmt.Errorf("groups[%d] has no id", i)
		case sizes[g.ID] > 0:
			return fmt.Errorf("groups[%d]: %q is listed twice", i, g.ID)
		case g.Rank < 0 || g.Rank >= len(g.Members):
			return fmt.Errorf("groups[%d]: rank %d is not one of its %d members", i, g.Rank, len(g.Members))
		case slices.Min(g.Members) < 0:
			return fmt.Errorf("groups[%d] has a negative member", i)
		}
		sizes[g.ID] = len(g.Members)
	}
	for i := range d.Ops {
		op := &d.Ops[i]
		if err := op.check(sizes[op.Group]); err != nil {
			return fmt.Errorf("ops[%d]: %w", i, err)
		}
		if i > 0 && op.Step < d.Ops[i-1].Step {
			return fmt.Errorf("ops[%d]: step %d follows step %d", i, op.Step, d.Ops[i-1].Step)
		}
	}
	return nil
}

// check takes the size of the operation's group, which is 0 if the dump lacks it.
func (op *Op) check(size int) error {
	switch {
	case size == 0:
		return fmt.Errorf("group %q is not listed", op.Group)
	case op.Kind == "":
		return errors.New("it has no kind")
	case !slices.Contains([]State{Finished, Queued, Enqueued, Launching, Failed, Captured}, op.State):
		return fmt.Errorf("state %q is unknown", op.State)
	case op.Bytes < 0:
		return fmt.Errorf("it has %d bytes", op.Bytes)
	case op.Peer != nil && (*op.Peer < 0 || *op.Peer >= size):
		return fmt.Errorf("peer %d is not in a group of %d", *op.Peer, size)
	case op.pointToPoint() && op.Peer == nil:
		return fmt.Errorf("a %s has no peer", op.Kind)
	case op.Kind != Own && op.State != Captured && op.position() == 0:
		return errors.New("a collective needs a sequence, and a send or recv a turn")
	}
	return nil
}

func (op *Op) pointToPoint() bool { return op.Kind == Send || op.Kind == Recv }

// position is the number by which the ranks' records of one operation find each other.
func (op *Op) position() uint64 {
	if op.pointToPoint() {
		return op.Turn
	}
	return op.Sequence
}

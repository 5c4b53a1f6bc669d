package comm

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/friend"
)

// staging is the registered memory that the engine gets in place of an operation's blocks that span pages.
type staging struct {
	send, recv alloc.Block   // Each is the operation's own block, or what stands in for that.
	allocated  []alloc.Block // There is one for each block that is staged, or one for both if they are in place.
}

// engineBlocks returns the blocks that the engine works on.
func (op *checked) engineBlocks() (send, recv alloc.Block) {
	if op.staging == nil {
		return op.Send, op.Recv
	}
	return op.staging.send, op.staging.recv
}

func (op *checked) stagingBlocks() []alloc.Block {
	if op.staging == nil {
		return nil
	}
	return op.staging.allocated
}

// stage points the buffers that span pages at staging blocks. Call unstage afterwards, even if it has failed.
// It must run without the attachment's lock, since an allocation at the limit waits for segments to be deregistered.
func (c *Comm) stage(ops []checked, after *alloc.Stream) error {
	for i := range ops {
		op := &ops[i]
		if !op.send.needsStaging && !op.recv.needsStaging {
			continue
		}
		if err := c.stageOne(op, after); err != nil {
			// A group that has ended cannot stage anything, and its own error then says more.
			return cmp.Or(c.Err(), fmt.Errorf("%s: %s: %w", c.name, op.Kind, err))
		}
	}
	return nil
}

func (c *Comm) stageOne(op *checked, after *alloc.Stream) error {
	s := &staging{send: op.Send, recv: op.Recv}
	op.staging = s
	standIn := func(b alloc.Block) (alloc.Block, error) {
		made, err := c.allocateStaging(b, after)
		if err == nil {
			s.allocated = append(s.allocated, made)
		}
		return made, err
	}
	var err error
	if op.send.overlaps(&op.recv) {
		err = s.replaceInPlace(standIn)
	} else {
		if op.send.needsStaging {
			s.send, err = standIn(op.Send)
		}
		if err == nil && op.recv.needsStaging {
			s.recv, err = standIn(op.Recv)
		}
	}
	if err != nil {
		return err
	}
	op.send, op.recv = Buffer{}, Buffer{}
	return cmp.Or(c.lookUp(&op.send, s.send), c.lookUp(&op.recv, s.recv))
}

// replaceInPlace gives two blocks, of which one holds the other, the same places in one staging block.
func (s *staging) replaceInPlace(standIn func(alloc.Block) (alloc.Block, error)) error {
	whole, part := &s.recv, &s.send
	if part.Size() > whole.Size() {
		whole, part = part, whole
	}
	offset := device.Size(part.Ptr() - whole.Ptr())
	var err error
	if *whole, err = standIn(*whole); err != nil {
		return err
	}
	*part, err = whole.Slice(offset, part.Size())
	return err
}

// allocateStaging returns a block of b's size that lies in one segment.
func (c *Comm) allocateStaging(b alloc.Block, after *alloc.Stream) (alloc.Block, error) {
	graph := after.Capturing()
	var first error
	for _, p := range c.stagingPools(b, graph) {
		// A free block in the cache of the group's stream has no unfinished work on it, so any stream may use it.
		s := c.stream
		if graph != nil && p == graph.Pool() {
			s = after
		}
		made, err := p.Alloc(b.Size(), s)
		if err == nil {
			return made, nil
		}
		if errors.Is(err, alloc.ErrPaused) && p == friend.Of(c.alloc).PoolOf(b) { // Then b has no memory to copy.
			return alloc.Block{}, err
		}
		first = cmp.Or(first, err)
	}
	return alloc.Block{}, fmt.Errorf("%v spans pages, and there is no memory to stage it in, so nothing was sent: %w", b, first)
}

// stagingPools returns the pools that can stage b, best first. In a graph's pool, one block serves many operations.
// The default pool is there for when b's own is closed or full. A lockstep pool is left out, since the other ranks may not stage.
func (c *Comm) stagingPools(b alloc.Block, graph *alloc.Graph) []*alloc.Pool {
	var pools []*alloc.Pool
	if graph != nil {
		pools = append(pools, graph.Pool())
	}
	pools = append(pools, friend.Of(c.alloc).PoolOf(b), c.alloc.DefaultPool())
	return slices.DeleteFunc(slices.Compact(pools), (*alloc.Pool).IsLockstep)
}

// unstage frees the staging blocks. The work or the graph that uses them keeps them from being reused until it has ended.
func (c *Comm) unstage(ops []checked) {
	for i := range ops {
		for _, b := range ops[i].stagingBlocks() {
			if err := c.alloc.Free(b); err != nil { // The caller would take an error to mean that nothing was sent.
				c.alloc.Logger().Error("cannot free a staging block", "communicator", c.name, "error", err)
			}
		}
	}
}

// stagingCopy is a copy to or from a staging block.
type stagingCopy struct{ to, from alloc.Block }

// addCopies adds the copy of what a staged operation reads, and the copy of what it writes.
func (l *lowered) addCopies(op *checked, rank int) {
	in := stagingCopy{to: op.staging.send, from: op.Send}
	out := stagingCopy{to: op.Recv, from: op.staging.recv}
	if op.Kind == Broadcast && op.Peer == rank && op.Send.Size() == 0 { // The root only reads its block.
		in, out = stagingCopy{to: op.staging.recv, from: op.Recv}, stagingCopy{}
	}
	if in.to != in.from {
		l.copiesIn = append(l.copiesIn, in)
	}
	if out.to != out.from {
		l.copiesOut = append(l.copiesOut, out)
	}
}

func enqueueCopies(s device.Stream, copies []stagingCopy) error {
	for _, c := range copies {
		if err := s.Copy(c.to.Ptr(), c.from.Ptr(), c.from.Size()); err != nil {
			return err
		}
	}
	return nil
}

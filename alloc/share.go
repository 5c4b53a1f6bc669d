package alloc

import (
	"fmt"
	"slices"
)

// Share is [Allocator.Pin] for a block that other devices have mapped, for as long
// as the program likes. So no allocation waits for p, and [Pool.Pause] refuses the
// block's pool until p ends. Close waits for it.
func (a *Allocator) Share(b Block, p *Pin) error {
	if a.unmade() || p == nil {
		return fmt.Errorf("alloc: %w: nil allocator or pin", ErrInvalid)
	}
	return a.withUsableBlock(b, func(n *node) error {
		u := n.ensureUses()
		released := func(p *Pin) bool { return p.state.Load() == pinReleased }
		u.graphs = append(slices.DeleteFunc(u.graphs, released), p)
		u.shares = append(slices.DeleteFunc(u.shares, released), p)
		return nil
	})
}

// sharedBy returns a pin from Share that still holds n, or nil. It needs the heap's lock.
func (n *node) sharedBy() *Pin {
	if n.uses != nil {
		if i := slices.IndexFunc(n.uses.shares, (*Pin).held); i >= 0 {
			return n.uses.shares[i]
		}
	}
	return nil
}

// noteShares notes who shares the freed blocks. It takes its own locks.
func (a *Allocator) noteShares(left *obstacles) {
	for _, h := range a.allHeaps(everyPool) {
		h.mu.Lock()
		for _, n := range h.pending {
			if by := n.sharedBy(); by != nil {
				left.holder(by.holder)
			}
		}
		h.mu.Unlock()
	}
}

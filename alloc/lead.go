package alloc

// lead spares a heap that raises peaks, while no other is at work, a settling for each step up.
//
// The other heaps are left with no room, so that their shares are their values, and
// are marked as overdrawn, so that whatever they do next ends the lead. Until then the
// leader raises its own shares as it needs, and each peak is at least the sum of all shares.
//
// It is written under every lock.
type lead struct {
	leader *heap
	// The last heap to raise a peak, and the other heaps' clocks then.
	climber *heap
	others  uint64
}

// noteClimb is told of a heap that has raised a peak. If it raised the last one too, and
// no other heap has been used since, it leads.
// It needs every lock, and heaps that are settled.
func (a *Allocator) noteClimb(h *heap) {
	others := a.operations() - h.clock
	if a.lead != (lead{climber: h, others: others}) {
		a.lead = lead{climber: h, others: others}
		return
	}
	a.lead, h.leads = lead{leader: h}, true
	for _, other := range a.heaps {
		if other != h {
			other.ledger.giveUpRoom()
			other.ledger.overdrawn = true
		}
	}
}

// endLead brings the peaks up to date with the leader's shares, if there is one. It needs every lock.
func (a *Allocator) endLead() {
	if a.lead.leader == nil {
		return
	}
	a.lead.leader.leads = false
	a.lead = lead{}
	a.eachAccount(func(c *account) {
		for k, g := range eachGauge {
			shares := c.gone[k][g]
			for _, h := range c.heaps {
				shares += h.ledger.share[k][g]
			}
			c.raisePeak(k, g, shares)
		}
		c.gone = [tallies]counts{}
	})
}

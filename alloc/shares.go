package alloc

// Peaks are over all streams, yet a hit must touch nothing shared. So each heap
// owns a share of every peak, and the shares add up to no more than the peak,
// both within each pool and over all of them.
// While every heap stays within its share, no peak can have been passed. A heap
// that overdraws has the allocator settle: add all heaps up, raise the peaks
// that were passed, and deal it more. Where that would happen all the time, see [lead] and [joint].
//
// All that follows needs every lock, but for settle, which takes them.

// settle brings the peaks up to date.
func (a *Allocator) settle() {
	a.lockAll()
	defer a.unlockAll()
	a.endLead()
	peaks := a.peaks
	if short := a.settleLocked(); short != nil && !a.noteSettled() && a.peaks != peaks {
		a.noteClimb(short)
	}
}

// settleLocked returns a heap that was short of room, or nil.
func (a *Allocator) settleLocked() (short *heap) {
	if a.endLead(); a.joint.on {
		if a.joint.left <= 0 {
			a.separate()
		}
		return nil
	}
	for _, h := range a.heaps {
		if !h.ledger.overdrawn {
			continue
		}
		h.ledger.overdrawn = false
		for k, g := range eachGauge {
			if h.ledger.room(k, g) < 0 {
				a.deal(k, g, h)
				short = h
			}
		}
	}
	return short
}

// deal raises the peaks that have been passed, and gives room to a heap that has run short.
// The others keep theirs, if what nobody owns is enough.
func (a *Allocator) deal(k kind, g gauge, short *heap) {
	need := -short.ledger.room(k, g)
	unowned := a.unowned(k, g, short)
	if unowned < 0 {
		a.dealEvenly(k, g, need)
		unowned = a.unowned(k, g, short)
	}
	// It gets half of what would be left if every heap came for as much. So where room
	// is scarce each has just what it uses, and heaps with a block each come to rest.
	heaps := int64(len(a.heaps))
	short.ledger.setRoom(k, g, max(unowned-need*heaps, 0)/2)
}

// unowned raises the two peaks that a heap counts in, if they have been passed.
// It returns the room below them that no other heap has.
func (a *Allocator) unowned(k kind, g gauge, of *heap) int64 {
	var total, owned, totalInPool, ownedInPool int64
	for _, h := range a.heaps {
		room := h.ledger.room(k, g)
		value := h.ledger.share[k][g] - room
		if h == of {
			room = 0
		}
		if total, owned = total+value, owned+max(room, 0); h.pool == of.pool {
			totalInPool, ownedInPool = totalInPool+value, ownedInPool+max(room, 0)
		}
	}
	return min(a.raisePeak(k, g, total)-owned, of.pool.raisePeak(k, g, totalInPool)-ownedInPool)
}

// dealEvenly takes all the room back, and shares out half of it, unless a part would be less than least.
func (a *Allocator) dealEvenly(k kind, g gauge, least int64) {
	fair := a.headroom(k, g) / int64(2*len(a.heaps))
	for _, p := range a.pools {
		each := min(fair, p.headroom(k, g)/int64(max(2*len(p.heaps), 1)))
		if each < least {
			each = 0
		}
		for _, h := range p.heaps {
			h.ledger.setRoom(k, g, each)
		}
	}
}

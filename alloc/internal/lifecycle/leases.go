package lifecycle

import (
	"fmt"
	"iter"
	"slices"

	"github.com/segalloc/segalloc/internal/lease"
)

// Offer adds a lease to a segment that is in service, and tells its watcher.
func (s *State) Offer(l *lease.Lease) {
	s.leases = append(s.leases, l)
	l.Holder().Offer(l)
}

// LeasedTo reports whether the watcher has a lease that has not ended.
func (s *State) LeasedTo(holder *lease.Holder) bool {
	return slices.ContainsFunc(s.leases, func(l *lease.Lease) bool { return l.Holder() == holder && !l.Ended() })
}

// DropEndedLeases forgets the leases that have ended. The segment may then be ready for BeginUnmap.
func (s *State) DropEndedLeases() { s.leases = slices.DeleteFunc(s.leases, (*lease.Lease).Ended) }

// DropAbandonedLeases ends the leases that nobody will release, for an allocator that is closing.
func (s *State) DropAbandonedLeases() {
	s.leases = slices.DeleteFunc(s.leases, (*lease.Lease).EndIfAbandoned)
}

// DropOffer lets a watcher's lease lapse, unless the watcher has claimed it.
func (s *State) DropOffer(holder *lease.Holder) {
	s.leases = slices.DeleteFunc(s.leases, func(l *lease.Lease) bool { return l.Holder() == holder && l.Lapse() })
}

// Claimants yields the watchers that have claimed the segment and may yet release it.
func (s *State) Claimants() iter.Seq[*lease.Holder] {
	return func(yield func(*lease.Holder) bool) {
		for _, l := range s.leases {
			if l.State() == lease.Claimed && !yield(l.Holder()) {
				return
			}
		}
	}
}

// Leases yields all the segment's leases, in the order of their offers.
func (s *State) Leases() iter.Seq[*lease.Lease] { return slices.Values(s.leases) }

// Claimed returns the leases that watchers have claimed.
func (s *State) Claimed() []*lease.Lease {
	return slices.DeleteFunc(slices.Clone(s.leases), func(l *lease.Lease) bool { return l.State() != lease.Claimed })
}

// Abandoned returns an error if a watcher will never let go of the segment, which has the given name.
func (s *State) Abandoned(name fmt.Stringer) error {
	for _, l := range s.leases {
		if l.State() == lease.Abandoned {
			return fmt.Errorf("%v stays mapped, since %q could not let go of it", name, l.Holder().Name)
		}
	}
	return nil
}

// KeepAddressesFor keeps the segment's addresses from being used again until the watcher has been destroyed.
// The caller sets captured if a graph has captured the watcher's work on the segment.
func (s *State) KeepAddressesFor(holder *lease.Holder, captured bool) {
	for i := range s.addressKeepers {
		if h := &s.addressKeepers[i]; h.holder == holder {
			h.captured = h.captured || captured
			return
		}
	}
	s.addressKeepers = append(s.addressKeepers, addressKeeper{holder, captured})
}

// AddressesKept reports whether a watcher that still exists may remember the segment's addresses.
func (s *State) AddressesKept() bool {
	return slices.ContainsFunc(s.addressKeepers, func(h addressKeeper) bool { return !h.holder.Destroyed() })
}

// Capturers returns the watchers whose work on the segment a graph has captured, also those that have been destroyed.
func (s *State) Capturers() (list []*lease.Holder) {
	for _, h := range s.addressKeepers {
		if h.captured {
			list = append(list, h.holder)
		}
	}
	return list
}

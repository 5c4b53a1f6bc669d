// Package lifecycle owns the phase of a segment: how far it has got from being mapped to being gone.
//
//	           Serve             Withdraw              Recall             BeginUnmap
//	(mapped) --------> inService --------> announcing --------> recalling ----------> unmapping
//	                       ^                                     ^     ^                 | EndUnmap
//	                       |                                     |     '---- failed -----|
//	                       |        Serve             Reopen     |                       |
//	                       '------------------------ evicted ----'  <------- paused -----|
//	                                                                                     |
//	                       BeginFreeingAddresses                                         |
//	  gone <-- freeingAddresses <-------------- addressOnly <-- a watcher remembers -----|
//	   ^                                                        the addresses            |
//	   '---------------------------------------------------------------------------------'
//
// The methods change the state, queue leases with the watchers, and say what the caller must do next: tell the subscribers while
// the segment is announcing, and call the driver while it is unmapping. The allocator's lock
// guards a [State], and the caller releases that lock for those two steps.
package lifecycle

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/alloc/internal/wait"
	"github.com/segalloc/segalloc/internal/lease"
)

type phase uint8

const (
	mapped           phase = iota // Nobody has been told of the segment yet.
	inService                     // Blocks can be allocated in it.
	announcing                    // Subscribers are being told that it will go.
	recalling                     // Watchers still hold it, or its unmap has failed.
	unmapping                     // The driver is taking its memory.
	evicted                       // Its pool is paused. It keeps its addresses and its blocks.
	addressOnly                   // It has no memory, and only keeps its addresses from being used again.
	freeingAddresses              // The driver is taking those addresses.
	gone
)

// State is the phase of one segment, and who has a say in it. The zero State is that of a segment that has just been mapped.
type State struct {
	phase          phase
	pausing        bool // It is to keep its addresses and its blocks when it loses its memory.
	leases         []*lease.Lease
	addressKeepers []addressKeeper
	unmapErr       error // This is why the last unmap failed.
}

// addressKeeper is a watcher that may remember the segment's addresses after it has released its lease. NCCL does
// that with a registration that a capture has seen, and would take a new segment at those addresses for the old one.
type addressKeeper struct {
	holder   *lease.Holder
	captured bool // A graph has captured the watcher's work on the segment, so even a pause would mislead the watcher.
}

// Serve puts a new segment, or one whose pool resumes, in service.
func (s *State) Serve() {
	s.phase = inService
	s.pausing = false
	s.unmapErr = nil
}

// InService reports whether the segment is in service, so that it can be offered to a watcher.
func (s *State) InService() bool { return s.phase == inService }

// Pause has the next unmap keep the segment's addresses.
func (s *State) Pause() { s.pausing = true }

// Pausing reports whether Pause has been called since the segment was last put in service.
func (s *State) Pausing() bool { return s.pausing }

// Withdraw takes the segment out of service, and reports whether it was in service.
// If so, the caller tells the subscribers, and then calls Recall.
func (s *State) Withdraw() bool {
	if s.phase != inService {
		return false
	}
	s.phase = announcing
	return true
}

// Recall lets the offers that nobody has claimed lapse, and asks the watchers for the other leases.
func (s *State) Recall() {
	s.phase = recalling
	s.leases = slices.DeleteFunc(s.leases, (*lease.Lease).Lapse)
	for _, l := range s.leases {
		if l.State() == lease.Claimed {
			l.Holder().Recall(l)
		}
	}
}

// Unmap is a driver call that takes a segment's memory.
type Unmap uint8

// The answers of BeginUnmap.
const (
	NotYet        Unmap = iota // The segment has not been recalled, or a watcher still holds it.
	WithAddresses              // Give the memory and the addresses back.
	KeepAddresses              // Give only the memory back.
)

// CanUnmap reports whether the segment has been recalled, and nobody holds it.
func (s *State) CanUnmap() bool { return s.phase == recalling && len(s.leases) == 0 }

// BeginUnmap says which driver call to make now, if any. The caller then passes the call's result to EndUnmap.
// Unless heedWatchers is set, the addresses go even if a watcher remembers them.
func (s *State) BeginUnmap(heedWatchers bool) Unmap {
	if !s.CanUnmap() {
		return NotYet
	}
	s.phase = unmapping
	if s.pausing || heedWatchers && s.AddressesKept() {
		return KeepAddresses
	}
	return WithAddresses
}

// EndUnmap takes the result of the driver call. It reports whether the segment has lost
// its memory by this call, which it has not if the call failed or ConfirmUnmapped came first.
func (s *State) EndUnmap(call Unmap, err error) bool {
	if s.phase != unmapping {
		return false
	}
	s.unmapErr = err
	switch {
	case err != nil:
		s.phase = recalling
	case s.pausing:
		s.phase = evicted
	case call == KeepAddresses:
		s.phase = addressOnly
	default:
		s.phase = gone
	}
	return err == nil
}

// ConfirmUnmapped ends an unmap whose call has not returned yet, and reports whether there was one. It is for
// when the driver has already given the addresses to a new segment, which shows that the call has worked.
func (s *State) ConfirmUnmapped() bool { return s.EndUnmap(WithAddresses, nil) }

// AddressOnly reports whether the segment has nothing left but addresses that a watcher may remember.
func (s *State) AddressOnly() bool { return s.phase == addressOnly }

// BeginFreeingAddresses reports whether the caller is to give the addresses back now, and then to call EndFreeingAddresses.
func (s *State) BeginFreeingAddresses(heedWatchers bool) bool {
	if s.phase != addressOnly || heedWatchers && s.AddressesKept() {
		return false
	}
	s.phase = freeingAddresses
	return true
}

// EndFreeingAddresses takes the result of the driver call.
func (s *State) EndFreeingAddresses(err error) {
	s.phase = gone
	if err != nil {
		s.phase = addressOnly
	}
}

// StopEviction is for a pool that resumes. If the segment's eviction is still under way, it records in found what that waits
// for. Otherwise it moves the segment to the phase evicted, even from recalling if its unmap has failed or can never happen.
func (s *State) StopEviction(name fmt.Stringer, found *wait.Blockers) {
	var own wait.Blockers
	s.ReportBlockers(name, &own)
	if !own.Waiting {
		s.phase = evicted
	}
	own.Failure = nil // A segment that cannot be evicted is no obstacle to resuming.
	found.Add(own)
}

// Reopen makes an evicted segment ready for another unmap. If forGood is set, that one takes the addresses too.
func (s *State) Reopen(forGood bool) {
	if s.phase == evicted {
		s.phase = recalling
		s.pausing = !forGood
	}
}

// ReportBlockers records in found what a withdrawn segment is waiting for before it has lost its memory.
func (s *State) ReportBlockers(name fmt.Stringer, found *wait.Blockers) {
	switch s.phase {
	case mapped, inService, announcing, unmapping:
		found.Waiting = true
	case recalling:
		if s.CanUnmap() && s.unmapErr == nil { // Whoever has ended the last lease is about to unmap it.
			found.Waiting = true
		}
		found.Fail(s.unmapErr)
		found.Fail(s.Abandoned(name))
		for _, l := range s.leases {
			if l.State() != lease.Abandoned {
				found.AddHolder(l.Holder().Name)
			}
		}
	case evicted, addressOnly, freeingAddresses, gone:
	}
}

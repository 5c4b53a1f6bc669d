package snapshot

import (
	"slices"

	"github.com/segalloc/segalloc/device"
)

// Registration says when a segment was registered with a communicator or another target, and when it was deregistered.
// Each mapping of a page is a segment here, also one that [Snapshot.Segments] leaves out or joins with its neighbours.
type Registration struct {
	Holder  string // the target's name
	Segment SegmentID
	Addr    device.Ptr
	Size    device.Size
	// From is the Seq that the next event got, or was to get, after the segment had been registered.
	// Until is the same for the deregistration, and is 0 if the target still holds the segment.
	From, Until uint64
	// The times of the two changes. A time is 0 if no history was being kept, or if the change has not happened.
	FromUnixMicro, UntilUnixMicro int64
}

// Holders returns the sorted names of the targets that held any of the size bytes at addr when the event
// with the given Seq happened. A Seq beyond the last event's asks about the moment of the snapshot.
// If the trace does not have the registrations of that time, known is false.
func (t *Trace) Holders(addr device.Ptr, size device.Size, seq uint64) (names []string, known bool) {
	if t.RegistrationsFrom == 0 || seq < t.RegistrationsFrom {
		return nil, false
	}
	for i := range t.Registrations {
		r := &t.Registrations[i]
		inForce := r.From <= seq && (r.Until == 0 || seq < r.Until)
		if inForce && max(r.Addr, addr) < min(r.Addr.Add(r.Size), addr.Add(size)) {
			names = append(names, r.Holder)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), true
}

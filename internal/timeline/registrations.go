package timeline

import (
	"slices"
	"sort"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// Registration says that a target held a segment from From up to but not including Until.
// A moment has the holders that there were at the event before it, and moment 0 has those of the first event.
type Registration struct {
	Holder      string
	Addr        device.Ptr
	Size        device.Size
	From, Until Moment
}

func (t *Timeline) followRegistrations(recorded *snapshot.Trace) {
	if recorded.RegistrationsFrom == 0 {
		t.RegistrationsFrom = t.never()
		return
	}
	t.RegistrationsFrom = t.firstMomentFrom(recorded.RegistrationsFrom)
	for _, r := range recorded.Registrations {
		from, until := t.firstMomentFrom(r.From), t.never()
		if r.Until != 0 {
			until = t.firstMomentFrom(r.Until)
		}
		if from < until {
			t.Registrations = append(t.Registrations, Registration{r.Holder, r.Addr, r.Size, from, until})
		}
	}
}

// firstMomentFrom returns the first moment that shows a change which came just before the event with the given Seq.
func (t *Timeline) firstMomentFrom(seq uint64) Moment {
	i := sort.Search(len(t.Events), func(i int) bool { return t.Events[i].Seq >= seq })
	if i == 0 {
		return 0
	}
	return Moment(i + 1)
}

// setHolders gives the segments of a moment, which are sorted by address, the holders that they
// had then. If the trace does not say, the segments keep the holders that they have in the snapshot.
func (t *Timeline) setHolders(segments []snapshot.Segment, m Moment) {
	if m < t.RegistrationsFrom {
		return
	}
	for i := range segments {
		segments[i].Registered = nil
	}
	for _, r := range t.Registrations {
		if m < r.From || m >= r.Until {
			continue
		}
		i := sort.Search(len(segments), func(i int) bool { return segments[i].Addr.Add(segments[i].Size) > r.Addr })
		for ; i < len(segments) && segments[i].Addr < r.Addr.Add(r.Size); i++ {
			segments[i].Registered = append(segments[i].Registered, r.Holder)
		}
	}
	for i := range segments {
		slices.Sort(segments[i].Registered)
		segments[i].Registered = slices.Compact(segments[i].Registered)
	}
}

package timeline

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/snapshot"
)

// followTotals makes the bytes at each moment agree with the allocator's own count, where the file has that.
func (t *Timeline) followTotals(totals []snapshot.Total) {
	if len(totals) == 0 {
		return
	}
	var seq uint64
	var reserved device.Size
	var missed device.Size // the allocated bytes that no block accounts for
	var most device.Size
	for m := range t.Allocated {
		if 0 < m && m <= len(t.Events) {
			seq = t.Events[m-1].Seq
		}
		for len(totals) > 0 && totals[0].Seq <= seq {
			reserved = totals[0].Reserved
			missed = totals[0].Allocated - t.Allocated[m]
			most = max(most, missed, -missed)
			totals = totals[1:]
		}
		t.Reserved[m] = reserved
		t.Allocated[m] = max(t.Allocated[m]+missed, 0)
		t.Active[m] = max(t.Active[m]+missed, t.Allocated[m])
	}
	if most > 0 {
		t.note("the profiler missed some calls, as it does on threads that it does not follow, so the blocks differ from the totals by up to %v", most)
	}
}

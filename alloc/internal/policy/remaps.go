package policy

import "github.com/segalloc/segalloc/device"

// Remaps counts how often a range's addresses have had one page unmapped for another. It starts again when there are too many addresses.
// The zero Remaps is ready.
//
// A loop may settle everywhere but at a few addresses, for which no page is idle at all the moments when they are in use.
// Those would be remapped in every turn of the loop, for ever. A new page for each of them ends that.
type Remaps struct {
	counts map[device.Ptr]int
}

// Add counts a remap, and reports whether a new page should now be granted for the address.
func (r *Remaps) Add(addr device.Ptr) bool {
	tooScattered := r.counts[addr] == 0 && len(r.counts) == fewAddresses
	if r.counts == nil || tooScattered {
		r.counts = map[device.Ptr]int{}
	}
	r.counts[addr]++
	if r.counts[addr] < toleratedRemaps {
		return false
	}
	delete(r.counts, addr)
	return true
}

package peer

import (
	"github.com/segalloc/segalloc/device"
)

// rankInfo is what a rank says of itself before anything is exported.
type rankInfo struct {
	Place        device.Place
	Process      string
	Nonce        string      // rank 0's tells the buffer from any other
	Offset, Size device.Size // of the block, from the start of its first segment
	HasPage      bool        // it has a signal page
}

// layout says which ranks reach each other, and how. Every rank works out the same one.
type layout struct {
	ranks  []rankInfo
	domain []int          // by rank
	reach  []device.Route // by domain: the furthest route that none of its ranks has been refused
}

func newLayout(ranks []rankInfo) *layout {
	places := make([]device.Place, len(ranks))
	for rank, c := range ranks {
		places[rank] = c.Place
	}
	l := &layout{ranks: ranks, domain: make([]int, len(ranks))}
	for i, ranks := range device.Domains(places) {
		l.reach = append(l.reach, device.ByFabric)
		for _, rank := range ranks {
			l.domain[rank] = i
		}
	}
	return l
}

// narrow keeps rank's domain from routes beyond reach. That splits it into its
// machines, its processes or its ranks, so those who reach each other stay a clique.
func (l *layout) narrow(rank int, reach device.Route) {
	d := l.domain[rank]
	l.reach[d] = min(l.reach[d], reach)
}

// route returns how two different ranks map each other's memory, or 0 if they do not.
func (l *layout) route(a, b int) device.Route {
	r := device.ByFabric
	if x, y := &l.ranks[a], &l.ranks[b]; x.Place.Machine == y.Place.Machine {
		if r = device.ByDescriptor; x.Process == y.Process {
			r = device.Direct
		}
	}
	if a == b || l.domain[a] != l.domain[b] || r > l.reach[l.domain[a]] {
		return 0
	}
	return r
}

// copies reports whether a transfer between two different ranks goes by copy. Signal pages do not leave a machine.
func (l *layout) copies(a, b int) bool {
	r := l.route(a, b)
	return (r == device.Direct || r == device.ByDescriptor) && l.ranks[a].HasPage && l.ranks[b].HasPage
}

// uses reports whether any rank reaches rank by r.
func (l *layout) uses(rank int, r device.Route) bool {
	for other := range l.ranks {
		if l.route(rank, other) == r {
			return true
		}
	}
	return false
}

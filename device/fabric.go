package device

import "fmt"

// Fabric names the GPUs, on any number of machines, that reach each other over NVLink.
// The zero Fabric means that a GPU is in none.
type Fabric struct {
	Cluster [16]byte // a UUID: bytes, not text
	Clique  uint32   // the part of the cluster; it means nothing without one
}

// String names the cluster and the clique, or says "no fabric".
func (f Fabric) String() string {
	u := f.Cluster
	if u == [16]byte{} {
		return "no fabric"
	}
	return fmt.Sprintf("cluster %x-%x-%x-%x-%x, clique %d", u[:4], u[4:6], u[6:8], u[8:10], u[10:], f.Clique)
}

// Place is where a rank's device is.
type Place struct {
	Machine string // equal for the ranks of one machine, and for no others
	Fabric  Fabric
}

// Domains divides ranks, which index places, into those that can map each other's memory.
// Ranks with the same cluster and clique are one domain, and those with no cluster
// are one for each machine. Each domain is in rising order, and so are their first ranks.
func Domains(places []Place) [][]int {
	var domains [][]int
	index := map[Place]int{}
	for rank, p := range places {
		key := Place{Fabric: p.Fabric}
		if p.Fabric.Cluster == [16]byte{} {
			key = Place{Machine: p.Machine}
		}
		i, ok := index[key]
		if !ok {
			i, index[key] = len(domains), len(domains)
			domains = append(domains, nil)
		}
		domains[i] = append(domains[i], rank)
	}
	return domains
}

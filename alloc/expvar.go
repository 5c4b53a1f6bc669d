package alloc

import (
	"encoding/json"
	"fmt"
	"maps"
)

// Var returns the statistics as an expvar.Var, to publish under a name of your choice:
//
//	expvar.Publish("gpu0", a.Var())
//
// Its JSON has "stats", under the keys of [Stats.All]; "pools", the same by name,
// with pinned host memory; and "labels". This package does not import expvar,
// which would add a route to the program's default HTTP server.
func (a *Allocator) Var() fmt.Stringer { return variable{a} }

type variable struct{ alloc *Allocator }

func (v variable) String() string {
	a := v.alloc
	flatten := func(s Stats) map[string]int64 { return maps.Collect(s.All()) }
	all := struct {
		Stats  map[string]int64            `json:"stats"`
		Pools  map[string]map[string]int64 `json:"pools"`
		Labels map[string]LabelStats       `json:"labels"`
	}{flatten(a.Stats()), map[string]map[string]int64{}, a.Labels()}
	pools := a.Pools()
	if !a.unmade() {
		pools = append(pools, a.HostPool())
	}
	for _, p := range pools {
		all.Pools[p.name] = flatten(p.Stats())
	}
	text, _ := json.Marshal(all) // numbers and strings always encode
	return string(text)
}

package torchdump

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// findStatuses returns the status of each part, where it can be told which that is.
//
// pg_status goes by a number that each rank gives its groups as it makes them, and only an entry
// says which group has which. A file may have no entry of a group: above all, that of the rank at fault.
func (j *job) findStatuses() map[*part]status {
	type place struct {
		numbers string // all that the rank has, which ranks with the same kinds of group share
		number  int64
	}
	ids := map[*process]map[string]int64{}
	descriptions := map[place]string{}
	for _, p := range j.processes {
		ids[p] = map[string]int64{}
		numbers := fmt.Sprint(p.statusIDs())
		for name, part := range p.parts {
			if len(part.calls) > 0 {
				ids[p][name] = part.calls[0].groupID
			}
		}
		for _, name := range slices.Sorted(maps.Keys(ids[p])) {
			descriptions[place{numbers, ids[p][name]}] = p.parts[name].group.description
		}
	}
	statuses := map[*part]status{}
	for _, p := range j.processes {
		if inOrder := p.idsInOrder(j.memberships, ids[p]); inOrder != nil {
			ids[p] = inOrder
		}
		numbers := fmt.Sprint(p.statusIDs())
		described := map[string][]string{}
		for name, part := range p.parts {
			described[part.group.description] = append(described[part.group.description], name)
		}
		for _, id := range p.statusIDs() {
			description := descriptions[place{numbers, id}]
			if names := described[description]; description != "" && len(names) == 1 {
				if _, known := ids[p][names[0]]; !known {
					ids[p][names[0]] = id
				}
			}
		}
		for name, id := range ids[p] {
			if s, ok := p.statuses[id]; ok {
				statuses[p.parts[name]] = s
			}
		}
	}
	return statuses
}

func (p *process) statusIDs() []int64 { return slices.Sorted(maps.Keys(p.statuses)) }

// idsInOrder pairs the listed groups with the statuses, since names that are numbers also rise as groups are made.
// It returns nil if the names are hashes, if a group lacks a status, or if an entry says otherwise.
func (p *process) idsInOrder(all memberships, known map[string]int64) map[string]int64 {
	numbers := map[string]int{}
	for name := range all.named(p.File) {
		n, err := strconv.Atoi(name)
		if err != nil {
			return nil
		}
		numbers[name] = n
	}
	if len(numbers) != len(p.statuses) {
		return nil
	}
	names := slices.SortedFunc(maps.Keys(numbers), func(a, b string) int { return cmp.Or(cmp.Compare(numbers[a], numbers[b]), cmp.Compare(a, b)) })
	ids := map[string]int64{}
	for i, id := range p.statusIDs() {
		ids[names[i]] = id
	}
	for name, id := range known {
		if paired, ok := ids[name]; !ok || paired != id {
			return nil
		}
	}
	return ids
}

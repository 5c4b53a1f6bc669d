package torchdump

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unique"
)

// maxRanks is more than any job has. It bounds the memory that a number in a file's name can claim.
const maxRanks = 1 << 20

// roster is the ranks of a group in the job, in the group's order. Equal rosters share their memory.
type roster struct{ text unique.Handle[string] }

func newRoster(ranks []string) (roster, error) {
	seen := make(map[int]bool, len(ranks))
	for _, text := range ranks {
		rank, err := strconv.Atoi(text)
		if err != nil || rank < 0 || rank >= maxRanks {
			return roster{}, fmt.Errorf("%s is not a rank", quoted(text))
		}
		if seen[rank] {
			return roster{}, errors.New("a rank is listed twice")
		}
		seen[rank] = true
	}
	return roster{unique.Make(strings.Join(ranks, " "))}, nil
}

// membership is a roster in the forms that are looked up.
type membership struct {
	ranks   []int
	places  map[int]int // the rank in the group, by the rank in the job
	highest int
}

func newMembership(ranks []int) *membership {
	m := &membership{ranks: ranks, places: make(map[int]int, len(ranks))}
	for place, rank := range ranks {
		m.places[rank] = place
		m.highest = max(m.highest, rank)
	}
	return m
}

func (m *membership) has(rank int) bool {
	_, ok := m.places[rank]
	return ok
}

// memberships parses each roster once, as every dump of a job repeats the largest.
type memberships map[roster]*membership

func (all memberships) of(r roster) *membership {
	if all[r] == nil {
		var ranks []int
		for text := range strings.FieldsSeq(r.text.Value()) {
			rank, _ := strconv.Atoi(text) // newRoster has checked it
			ranks = append(ranks, rank)
		}
		all[r] = newMembership(ranks)
	}
	return all[r]
}

// named returns the memberships of a file's groups by their names. It leaves out those with
// no members, and the one with no name, under which Gloo lists the ranks of any of its groups.
func (all memberships) named(f *File) map[string]*membership {
	named := map[string]*membership{}
	for _, c := range f.configs {
		if m := all.of(c.members); c.name != "" && len(m.ranks) > 0 {
			named[c.name] = m
		}
	}
	return named
}

// possibleRanks returns the ranks that could have written a file, and false if its contents rule out none.
func (all memberships) possibleRanks(f *File) (possible []int, limited bool) {
	named := all.named(f)
	for _, m := range named {
		if !limited || len(m.ranks) < len(possible) {
			possible = m.ranks
		}
		limited = true
	}
	for _, e := range f.entries {
		if m := named[e.group]; m != nil && e.self >= 0 && e.self < len(m.ranks) {
			possible = m.ranks[e.self : e.self+1]
			break
		}
	}
	possible = slices.Clone(possible)
	for _, m := range named {
		possible = slices.DeleteFunc(possible, func(rank int) bool { return !m.has(rank) })
	}
	return possible, limited
}

var digits = regexp.MustCompile(`[0-9]+`)

// numbersIn returns the numbers in a file's name, the last first. Those of its folder follow, if that is named for a rank.
func numbersIn(path string) (numbers []int) {
	name := filepath.Base(path)
	if folder := filepath.Base(filepath.Dir(path)); strings.Contains(strings.ToLower(folder), "rank") {
		name = folder + "/" + name
	}
	for _, text := range digits.FindAllString(name, -1) {
		n, _ := strconv.Atoi(text) // one that is too large is no rank
		numbers = append(numbers, n)
	}
	slices.Reverse(numbers)
	return numbers
}

// findRanks returns the rank of each file, or -1 where it is not known.
//
// PyTorch ends the name with the rank. A program that writes its own dumps may put the rank anywhere,
// so the place in the names that gives the most different ranks is taken, the last place if there is a tie.
func findRanks(files []*File, all memberships) []int {
	var columns [][]int // the files' ranks, for each place
	only := slices.Repeat([]int{-1}, len(files))
	for i, f := range files {
		possible, limited := all.possibleRanks(f)
		if len(possible) == 1 {
			only[i] = possible[0]
		}
		for place, n := range numbersIn(f.path) {
			if place == len(columns) {
				columns = append(columns, slices.Repeat([]int{-1}, len(files)))
			}
			if n < maxRanks && (!limited || slices.Contains(possible, n)) {
				columns[place][i] = n
			}
		}
	}
	best := slices.Repeat([]int{-1}, len(files))
	for _, column := range columns {
		if distinct(column) > distinct(best) {
			best = column
		}
	}
	for i, rank := range only {
		if rank >= 0 {
			best[i] = rank
		}
	}
	return best
}

func distinct(ranks []int) int {
	known := slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return rank < 0 })
	slices.Sort(known)
	return len(slices.Compact(known))
}

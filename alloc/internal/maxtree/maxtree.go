// Package maxtree finds the first value in a list that is at least as large as a given one.
//
// The list is the lowest level of a tree, and each entry of a higher level bounds a group of
// entries below it from above. To lower a value leaves those bounds as they are, which is
// cheap. A search that enters a group in vain then corrects the group's bound, so stale
// bounds are corrected from the bottom up, one level with each search that they mislead.
package maxtree

import "github.com/segalloc/segalloc/device"

// groupSize is how many entries share a bound. Sixteen sizes fill two cache lines, and
// give a heap of a few hundred segments a tree of two or three levels.
const groupSize = 16

// group is padded with zeros, so that a search need not know where the list ends.
type group [groupSize]device.Size

// Tree is a list of sizes. The zero Tree is empty.
type Tree struct {
	levels [][]group // levels[0] is the list, and the last level is a single group.
	length int
}

// Append adds a zero to the end of the list.
func (t *Tree) Append() {
	t.length++
	entries := t.length
	for level := 0; ; level++ {
		if level == len(t.levels) {
			var top group
			if level > 0 {
				top[0] = t.levels[level-1][0].largest()
			}
			t.levels = append(t.levels, []group{top})
		}
		if entries > groupSize*len(t.levels[level]) {
			t.levels[level] = append(t.levels[level], group{})
		}
		entries = len(t.levels[level])
		if entries == 1 {
			return
		}
	}
}

func (g *group) largest() (most device.Size) {
	for _, v := range g {
		most = max(most, v)
	}
	return most
}

func (t *Tree) entry(level int, i uint) *device.Size {
	return &t.levels[level][i/groupSize][i%groupSize]
}

// At returns the value at index i.
func (t *Tree) At(i int) device.Size { return *t.entry(0, uint(i)) }

// Lower replaces the value at index i with one that is no larger.
func (t *Tree) Lower(i int, value device.Size) { *t.entry(0, uint(i)) = value }

// Raise makes the value at index i at least the given one.
func (t *Tree) Raise(i int, value device.Size) {
	index := uint(i)
	for _, level := range t.levels {
		entry := &level[index/groupSize][index%groupSize]
		*entry = max(*entry, value)
		index /= groupSize
	}
}

// Next returns the first index, from the given one on, whose value is at
// least size, which must be positive. It returns -1 if there is none.
func (t *Tree) Next(from int, size device.Size) int {
	level, start := uint(0), uint(from)
	if from == 0 {
		level = uint(len(t.levels) - 1)
	}
	for level < uint(len(t.levels)) && start/groupSize < uint(len(t.levels[level])) {
		g := &t.levels[level][start/groupSize]
		i := start % groupSize
		for i < groupSize && g[i] < size {
			i++
		}
		found := start - start%groupSize + i
		switch {
		case i == groupSize:
			level++
			if start%groupSize == 0 && level < uint(len(t.levels)) {
				*t.entry(int(level), start/groupSize) = g.largest()
			}
			start = found / groupSize
		case level == 0:
			return int(found)
		default:
			level--
			start = found * groupSize
		}
	}
	return -1
}

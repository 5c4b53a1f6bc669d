// Package holdings compares who holds the memory in different snapshots, after the snapshots themselves are gone.
package holdings

import (
	"cmp"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/analysis"
	"github.com/segalloc/segalloc/internal/textfmt"
)

// Owners keeps one copy of each owner, however many snapshots have it. The zero Owners is ready for use.
type Owners struct {
	byKey map[string]*owner
}

type owner struct {
	analysis.Owner
	key string
}

// Table is the bytes that each owner holds at one moment. Only tables of the same [Owners] can be compared.
type Table struct {
	by    analysis.Grouping
	bytes map[*owner]device.Size
}

// Table returns the table of a ranking that lists all its holders. The ranking is changed to share its stacks with the earlier ones.
func (o *Owners) Table(r *analysis.Ranking) Table {
	t := Table{by: r.By, bytes: make(map[*owner]device.Size, len(r.Holders))}
	for i, h := range r.Holders {
		known := o.intern(h.Owner)
		t.bytes[known] += h.Bytes
		if slices.Equal(h.Stack, known.Stack) && h.Name == known.Name {
			r.Holders[i].Owner = known.Owner
		}
	}
	if r.Unknown.Bytes > 0 {
		t.bytes[o.intern(analysis.UnknownOwner(r.By))] += r.Unknown.Bytes
	}
	return t
}

func (o *Owners) intern(found analysis.Owner) *owner {
	if o.byKey == nil {
		o.byKey = map[string]*owner{}
	}
	key := analysis.OwnerKey(found)
	if o.byKey[key] == nil {
		o.byKey[key] = &owner{found, key}
	}
	return o.byKey[key]
}

// Distance returns the bytes in which two tables differ, over all their owners.
func Distance(a, b Table) (sum device.Size) {
	for o, bytes := range a.bytes {
		sum += max(bytes-b.bytes[o], 0)
	}
	for o, bytes := range b.bytes {
		sum += max(bytes-a.bytes[o], 0)
	}
	return sum
}

// Excess is an owner that holds more in one table than in those that it is compared with.
type Excess struct {
	analysis.Owner
	Bytes device.Size `json:"bytes"`
	// Usual is what it holds in the others, and Extra the difference.
	Usual device.Size `json:"usual_bytes"`
	Extra device.Size `json:"extra_bytes"`
}

// Beyond returns the owners that hold more in t than in the median of the others, the most first. It leaves out
// the tables that are grouped otherwise, as that of a file without stacks is, and returns nothing if none is left.
func (t Table) Beyond(others ...Table) []Excess {
	others = slices.DeleteFunc(slices.Clone(others), func(other Table) bool { return other.by != t.by })
	if len(others) == 0 {
		return nil
	}
	var all []Excess
	for _, o := range inOrder(t.bytes) {
		usual := Median(column(others, o))
		if t.bytes[o] > usual {
			all = append(all, Excess{o.Owner, t.bytes[o], usual, t.bytes[o] - usual})
		}
	}
	slices.SortStableFunc(all, func(x, y Excess) int { return cmp.Compare(y.Extra, x.Extra) })
	return all
}

// Largest returns all that each owner holds as an excess over nothing, the most first.
func (t Table) Largest() []Excess { return t.Beyond(Table{by: t.by}) }

// Main keeps the first few excesses, and none that is tiny beside the first. It is never nil.
func Main(all []Excess) []Excess {
	const most, partTiny = 5, 200
	kept := []Excess{}
	for _, e := range all[:min(len(all), most)] {
		if e.Extra > all[0].Extra/partTiny {
			kept = append(kept, e)
		}
	}
	return kept
}

// inOrder keeps reports from depending on the order of a map.
func inOrder[V any](byOwner map[*owner]V) []*owner {
	return slices.SortedFunc(maps.Keys(byOwner), func(x, y *owner) int { return cmp.Compare(x.key, y.key) })
}

func column(tables []Table, o *owner) []device.Size {
	sizes := make([]device.Size, len(tables))
	for i, t := range tables {
		sizes[i] = t.bytes[o]
	}
	return sizes
}

// Median returns the middle one of some sizes, or the lower of the two in the middle.
func Median(sizes []device.Size) device.Size {
	return slices.Sorted(slices.Values(sizes))[(len(sizes)-1)/2]
}

// Text returns an indented table of some excesses. usual is the heading for what they are compared with.
func Text(all []Excess, usual string) string {
	if len(all) == 0 {
		return ""
	}
	rows := [][]string{{"", "extra", "holds", usual}}
	for _, e := range all {
		rows = append(rows, analysis.OwnerRows(e.Owner, "", "+"+e.Extra.String(), e.Bytes.String(), textfmt.SizeOrDash(e.Usual))...)
	}
	return textfmt.Table("lrrrl", rows)
}

// Spread is what one owner holds across several tables.
type Spread struct {
	analysis.Owner
	Least  device.Size `json:"least_bytes"`
	Median device.Size `json:"median_bytes"`
	Most   device.Size `json:"most_bytes"`
	// MostIn lists the indices of the tables in which it holds the most.
	MostIn []int `json:"-"`
}

// Spreads returns the spread of every owner, the largest first.
func Spreads(tables []Table) []Spread {
	owners := map[*owner]device.Size{}
	for _, t := range tables {
		maps.Copy(owners, t.bytes)
	}
	var all []Spread
	for _, o := range inOrder(owners) {
		sizes := column(tables, o)
		s := Spread{Owner: o.Owner, Least: slices.Min(sizes), Median: Median(sizes), Most: slices.Max(sizes)}
		for i, size := range sizes {
			if size == s.Most {
				s.MostIn = append(s.MostIn, i)
			}
		}
		all = append(all, s)
	}
	slices.SortStableFunc(all, func(x, y Spread) int { return cmp.Compare(y.Most, x.Most) })
	return all
}

package analysis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
	"github.com/segalloc/segalloc/snapshot"
)

// DiffOptions has the fields of its public namesake, which documents them.
type DiffOptions struct {
	Device      *int
	At, From    When
	By          Grouping
	N           int
	Skip        []string
	WholeStacks bool
}

// Difference is what changed between two snapshots. Grew, Shrank, Rest and Unknown add up to the change in allocated bytes.
type Difference struct {
	// By is the grouping that was asked for, unless no block has what that takes.
	By Grouping `json:"by"`
	// Inferred is as in [Ranking].
	Inferred bool `json:"inferred"`
	// From and At are the moments of the two snapshots.
	From   When   `json:"from"`
	At     When   `json:"at"`
	Before Totals `json:"before"`
	After  Totals `json:"after"`
	Change Totals `json:"change"`

	Grew    []Change `json:"grew"`    // the most first
	Shrank  []Change `json:"shrank"`  // the most first
	Rest    Amount   `json:"rest"`    // the net change of the groups that are not listed
	Unknown Change   `json:"unknown"` // the blocks that lack what the grouping goes by
	Notes   []string `json:"notes"`

	omitted int // the groups in Rest
}

// Totals is the memory of a snapshot, or a change in it.
type Totals struct {
	Segments  int         `json:"segments"`
	Reserved  device.Size `json:"reserved_bytes"`
	Allocated device.Size `json:"allocated_bytes"`
	Blocks    int         `json:"allocated_blocks"`
	Pending   device.Size `json:"pending_bytes"`
}

// Change is a group of allocated blocks in two snapshots. Its Amount is After less Before.
type Change struct {
	Owner
	Amount
	Before Amount `json:"before"`
	After  Amount `json:"after"`
}

// Diff says what grew and what shrank from one snapshot to another. Blocks are matched by
// the text of their stacks and never by address, so the two may be of different processes.
func Diff(before, after *snapshot.Snapshot, o DiffOptions) (*Difference, error) {
	if err := checkGrouping(o.By, o.N); err != nil {
		return nil, err
	}
	at := cmp.Or(o.At, AtNow)
	from := cmp.Or(o.From, at)
	together := o.Device == nil && from == AtNow && at == AtNow
	was := &diffSide{name: "the first snapshot", snap: before}
	is := &diffSide{name: "the second snapshot", snap: after}
	if err := cmp.Or(was.measure(o.Device, together, from), is.measure(o.Device, together, at)); err != nil {
		return nil, err
	}
	g, notes := newGrouper(after, cmp.Or(o.By, ByStack), o.Skip, was.blocks(), is.blocks())
	notes = slices.Concat(notes, was.nameBlocks(g), is.nameBlocks(g), was.notes(g.by), is.notes(g.by))
	d := &Difference{
		By: g.by, Inferred: g.inferred, From: from, At: at, Before: was.Totals, After: is.Totals, Change: is.less(was.Totals),
		Grew: []Change{}, Shrank: []Change{}, Notes: distinct(notes),
	}

	changes := changesOf(was.tally(g), is.tally(g))
	d.Unknown = changes[groupKey{}]
	d.Unknown.Owner = UnknownOwner(g.by)
	maps.DeleteFunc(changes, func(key groupKey, c Change) bool { return key == groupKey{} || c.Amount == Amount{} })
	for _, key := range heaviestFirst(changes, func(c Change) device.Size { return max(c.Bytes, -c.Bytes) }) {
		c, list := changes[key], &d.Grew
		if c.Bytes < 0 || c.Bytes == 0 && c.Blocks < 0 {
			list = &d.Shrank
		}
		if len(*list) < o.N || o.N == 0 {
			c.Owner = g.owner(key, o.WholeStacks)
			*list = append(*list, c)
		} else {
			d.Rest.add(c.Amount)
			d.omitted++
		}
	}
	return d, nil
}

// distinct returns the notes without their repetitions.
func distinct(notes []string) []string {
	kept := []string{}
	for _, note := range notes {
		if !slices.Contains(kept, note) {
			kept = append(kept, note)
		}
	}
	return kept
}

func changesOf(before, after map[groupKey]Amount) map[groupKey]Change {
	changes := map[groupKey]Change{}
	for _, side := range []map[groupKey]Amount{before, after} {
		for key := range side {
			was, is := before[key], after[key]
			changes[key] = Change{Amount: Amount{is.Bytes - was.Bytes, is.Blocks - was.Blocks}, Before: was, After: is}
		}
	}
	return changes
}

func (t Totals) less(u Totals) Totals {
	return Totals{t.Segments - u.Segments, t.Reserved - u.Reserved, t.Allocated - u.Allocated, t.Blocks - u.Blocks, t.Pending - u.Pending}
}

// String returns a table of the totals, and one of the groups that changed.
func (d *Difference) String() string {
	heading := ""
	if d.From != d.At {
		heading = fmt.Sprintf("Before is %s, and after is %s.\n\n", Phrase(d.From), Phrase(d.At))
	} else if d.At != AtNow && d.At != "" {
		heading = fmt.Sprintf("Each snapshot is taken %s.\n\n", Phrase(d.At))
	}
	rows := [][]string{{"", "before", "after", "change"}}
	sizes := func(name string, was, is device.Size) {
		rows = append(rows, []string{name, was.String(), is.String(), signedSize(is - was)})
	}
	counts := func(name string, was, is int) {
		rows = append(rows, []string{name, fmt.Sprint(was), fmt.Sprint(is), signedCount(is - was)})
	}
	sizes("reserved", d.Before.Reserved, d.After.Reserved)
	sizes("allocated", d.Before.Allocated, d.After.Allocated)
	if d.Before.Pending != 0 || d.After.Pending != 0 {
		sizes("pending", d.Before.Pending, d.After.Pending)
	}
	counts("segments", d.Before.Segments, d.After.Segments)
	counts("blocks", d.Before.Blocks, d.After.Blocks)
	text := heading + textfmt.Table("lrrr", rows) + "\n"

	rows = [][]string{{"change", "blocks", "after", d.By.heading(d.Inferred)}}
	row := func(c Change) {
		rows = append(rows, OwnerRows(c.Owner, signedSize(c.Bytes), signedCount(c.Blocks), c.After.Bytes.String())...)
	}
	for _, c := range slices.Concat(d.Grew, d.Shrank) {
		row(c)
	}
	if d.omitted > 0 || d.Rest != (Amount{}) {
		rows = append(rows, OwnerRows(restOwner(d.omitted), signedSize(d.Rest.Bytes), signedCount(d.Rest.Blocks), "")...)
	}
	if d.Unknown.Amount != (Amount{}) {
		row(d.Unknown)
	}
	if len(rows) == 1 {
		return text + "Nothing that is allocated grew or shrank.\n" + textfmt.Notes(d.Notes)
	}
	return text + textfmt.Table("rrrl", rows) + textfmt.Notes(d.Notes)
}

func signedSize(s device.Size) string {
	if s > 0 {
		return "+" + s.String()
	}
	return s.String()
}

func signedCount(n int) string {
	if n == 0 {
		return "0"
	}
	return fmt.Sprintf("%+d", n)
}

package flight

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/textfmt"
)

func abridged(items []string) []string {
	if len(items) <= shown {
		return items
	}
	return append(items[:shown:shown], fmt.Sprintf("(%d more)", len(items)-shown))
}

// exactly tells apart sizes that would round to the same.
func exactly(size device.Size) string {
	if text := size.String(); !strings.Contains(text, ".") {
		return text
	}
	return fmt.Sprintf("%d B", size)
}

// sortedSet never returns nil, so that JSON has a list.
func sortedSet(numbers []int) []int {
	return append([]int{}, slices.Compact(slices.Sorted(slices.Values(numbers)))...)
}

func (g *group) inJob(ranks []int) []int {
	numbers := make([]int, len(ranks))
	for i, rank := range ranks {
		numbers[i] = g.members[rank]
	}
	return numbers
}

// ranks names ranks of the group by their numbers in the job, and by both where those differ.
func (g *group) ranks(ranks ...int) string {
	numbers := g.inJob(ranks)
	if slices.Equal(numbers, ranks) {
		return textfmt.Ranks(numbers)
	}
	return fmt.Sprintf("%s (group %s)", textfmt.Ranks(numbers), textfmt.Ranks(ranks))
}

func (g *group) String() string { return fmt.Sprintf("group %q", cmp.Or(g.name, g.id)) }

// at returns the words that say where a call was made, and none if its site is not known.
func at(site string) string {
	if site == "" {
		return ""
	}
	return " at " + site
}

func (h *history) String() string {
	if h.latest.Source != "" {
		return h.latest.Source
	}
	return fmt.Sprintf("%s, pid %d, %s", h.latest.Host, h.latest.PID, h.latest.Device)
}

func (in instance) String() string {
	g := in.group
	switch {
	case in.pointToPoint():
		return fmt.Sprintf("transfer #%d from %s to %s in %v", in.position, g.ranks(in.from), g.ranks(in.to), g)
	case in.own():
		return fmt.Sprintf("the application's own work on %s in %v", g.ranks(in.from), g)
	}
	kind := "collective"
	if sides := in.sides(); len(sides) > 0 {
		kind = sides[0].call.kind
	}
	return fmt.Sprintf("%s #%d of %v", kind, in.position, g)
}

func (g *group) describe(c call) string {
	parts := []string{c.kind, exactly(c.bytes), c.dataType, c.reduction}
	if c.received > 0 {
		parts = append(parts, "receives "+exactly(c.received))
	}
	if c.root >= 0 {
		parts = append(parts, "root "+g.ranks(c.root))
	}
	if c.pairs != "" {
		parts = append(parts, "pairs "+c.pairs)
	}
	if c.unregistered {
		parts = append(parts, "unregistered memory")
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ", ")
}

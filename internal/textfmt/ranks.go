package textfmt

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Ranks returns "rank 3" or "ranks 0-3, 8, 9", in rising order. It cuts a long list short.
func Ranks(ranks []int) string {
	const most = 16
	ranks = slices.Compact(slices.Sorted(slices.Values(ranks)))
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	var parts []string
	for len(ranks) > 0 && len(parts) < most {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		if n < 3 {
			n, parts = 1, append(parts, strconv.Itoa(ranks[0]))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", ranks[0], ranks[n-1]))
		}
		ranks = ranks[n:]
	}
	text := "ranks " + strings.Join(parts, ", ")
	if len(ranks) > 0 {
		text += fmt.Sprintf(" and %d more", len(ranks))
	}
	return text
}

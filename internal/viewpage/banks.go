package viewpage

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/segalloc/segalloc/device"
)

// bank is a range of addresses that are in use. JavaScript's numbers are exact only up to 2^53,
// so the page works with positions, which are addresses with the great gaps between banks closed.
type bank struct {
	Base     string `json:"base"` // the first address, in hexadecimal
	Position int64  `json:"position"`

	start device.Ptr
}

type banks []bank

// bankGap is the widest gap that a bank keeps, and the gap between the positions of two banks.
const bankGap = device.GiB

type extent struct {
	start device.Ptr
	size  device.Size
}

func newBanks(used []extent) banks {
	slices.SortFunc(used, func(x, y extent) int { return cmp.Compare(x.start, y.start) })
	var all banks
	var last bank
	var length uint64
	for _, e := range used {
		if all == nil || uint64(e.start-last.start) > length+uint64(bankGap) {
			last = bank{fmt.Sprintf("%#x", uint64(e.start)), last.Position + int64(length) + int64(bankGap), e.start}
			all, length = append(all, last), 0
		}
		length = max(length, uint64(e.start-last.start)+uint64(shown(e.size)))
	}
	return all
}

// position returns where p, which must be in a bank, is on the page.
func (all banks) position(p device.Ptr) int64 {
	b := all[sort.Search(len(all), func(i int) bool { return all[i].start > p })-1]
	return b.Position + int64(p-b.start)
}

// shown keeps the size that a damaged file gives from spoiling the page's sums.
func shown(n device.Size) int64 { return int64(min(max(n, 0), 1<<48)) }

package flight

import (
	"fmt"
	"slices"

	"github.com/segalloc/segalloc/internal/textfmt"
)

// doubt records a reason why the finding may name the wrong ranks.
func (f *finding) doubt(format string, args ...any) {
	if text := textfmt.Printable(fmt.Sprintf(format, args...)); !slices.Contains(f.Doubts, text) {
		f.Doubts = append(f.Doubts, text)
	}
}

// addDoubts says where a finding rests on calls that the dumps may not show.
func (f *finding) addDoubts() {
	switch f.Kind {
	case Absent, Unmatched:
		for _, p := range f.involved[0].parties {
			if p.absent(f.involved[0].position) && p.view.history.latest.Unrecorded != "" {
				f.doubt("A rank also looks absent while it waits for others in a call that is not recorded: %s. Its stack shows which it is.",
					p.view.history.latest.Unrecorded)
			}
		}
		f.doubtLostWaits(f.Suspects)
	case Order, Crossed, Stalled, Blocked:
		f.doubtLostWaits(f.ranksWhere(func(instance, party) bool { return true }))
	case Mismatch: // The only doubt that remains to be added is the one about a transfer, below.
	default:
		return
	}
	guessed := f.ranksWhere(func(in instance, p party) bool {
		return in.pointToPoint() && p.view != nil && p.view.history.latest.Incomplete
	})
	if len(guessed) > 0 {
		f.doubt("Earlier calls of %s are not in the dumps, so which send goes with which receive is a guess.", textfmt.Ranks(guessed))
	}
}

// doubtLostWaits adds a doubt if any of some ranks, numbered as in the job, may be stuck in a call that its ring has lost.
func (f *finding) doubtLostWaits(among []int) {
	ranks := f.ranksWhere(func(in instance, p party) bool {
		_, listed := slices.BinarySearch(among, in.group.members[p.rank])
		return listed && p.view != nil && p.view.history.mayHaveLostAWait()
	})
	if len(ranks) > 0 {
		f.doubt("The oldest call that is kept of %s is unfinished, so the hang may have begun in a call that is not in the dumps.", textfmt.Ranks(ranks))
	}
}

// ranksWhere returns the parties to the finding's operations that pass a test, by their numbers in the job and in rising order.
func (f *finding) ranksWhere(test func(instance, party) bool) (ranks []int) {
	for _, in := range f.involved {
		for _, p := range in.parties {
			if test(in, p) {
				ranks = append(ranks, in.group.members[p.rank])
			}
		}
	}
	return sortedSet(ranks)
}

// mayHaveLostAWait reports whether calls are missing before the first that is kept, and that one has not finished.
func (h *history) mayHaveLostAWait() bool {
	lost := h.latest.Incomplete || uint64(len(h.entries)) < h.latest.issued()
	return lost && len(h.entries) > 0 && h.entries[0].open
}

// unseen returns the ranks of the group whose part in the operation is not known: they left no dump, or their rings have lost it.
func (in instance) unseen() []int {
	return in.ranks(func(p party, e *entry) bool { return e == nil && !p.absent(in.position) })
}

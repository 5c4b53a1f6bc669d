package dumpdir

import (
	"cmp"
	"slices"
	"time"
)

const (
	// clockSkew is how far the clocks of two hosts are taken to differ at most.
	clockSkew = time.Minute
	// recent is the time whose first failure is kept, since the first in a directory may be months old.
	recent = 24 * time.Hour
)

type dump struct {
	name string
	stamp
}

// precedes reports whether a dump was surely written before the source of another had begun.
func (s stamp) precedes(other stamp) bool {
	if s.Host != other.Host {
		return s.Written+int64(clockSkew) < other.Began
	}
	return s.Written < other.Began
}

// failure is a dump, and the later ones whose sources existed when it was written. They are in the order of writing.
type failure []dump

func (f failure) lastWritten() int64 { return f[len(f)-1].Written }

// failuresOf returns the failures in the order in which they began.
func failuresOf(dumps []dump) (failures []failure) {
	slices.SortFunc(dumps, func(x, y dump) int { return cmp.Or(cmp.Compare(x.Written, y.Written), cmp.Compare(x.name, y.name)) })
	for _, d := range dumps {
		i := slices.IndexFunc(failures, func(f failure) bool { return !f[0].precedes(d.stamp) })
		if i < 0 {
			i = len(failures)
			failures = append(failures, nil)
		}
		failures[i] = append(failures[i], d)
	}
	return failures
}

// surplus returns the dumps to remove, for a source whose own dump has the given stamp. These failures are kept whole:
//
//   - the first, and the first recent one, because later failures are often only consequences;
//   - the latest ones;
//   - the one with the most dumps, so that a small job that keeps crashing does not push out the failure of a large one;
//   - any that the source's own dump could belong to.
func surplus(dumps []dump, own stamp, latest int) (removed []dump) {
	failures := failuresOf(dumps)
	if len(failures) <= latest {
		return nil
	}
	firstRecent := slices.IndexFunc(failures, func(f failure) bool { return f[0].Written >= own.Written-int64(recent) })
	var others []failure
	for i, f := range failures {
		if i != 0 && i != firstRecent {
			others = append(others, f)
		}
	}
	if len(others) <= latest {
		return nil
	}
	slices.SortStableFunc(others, func(x, y failure) int { return cmp.Compare(y.lastWritten(), x.lastWritten()) })
	largest := slices.MaxFunc(others, func(x, y failure) int { return cmp.Compare(len(x), len(y)) })
	for _, f := range others[latest:] {
		mayBeOwn := slices.ContainsFunc(f, func(d dump) bool { return !d.precedes(own) })
		if !mayBeOwn && f[0] != largest[0] {
			removed = append(removed, f...)
		}
	}
	return removed
}

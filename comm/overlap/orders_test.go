package overlap_test

import (
	"iter"
	"slices"

	"github.com/segalloc/segalloc/comm/overlap"
)

// This file is the model that the rule is tested against. It knows nothing of cycles.

// queues holds, for each rank, its kernels in the order that it runs them. A kernel is an index of a group.
type queues [][]int

// orders yields every way for the ranks to order their kernels.
func orders(groups []overlap.Group) iter.Seq[queues] {
	var q queues
	for kernel, g := range groups {
		for _, rank := range g {
			for len(q) <= rank {
				q = append(q, nil)
			}
			q[rank] = append(q[rank], kernel)
		}
	}
	return func(yield func(queues) bool) { q.permute(0, 0, yield) }
}

// permute tries each remaining kernel at one place of one rank's queue.
func (q queues) permute(rank, place int, yield func(queues) bool) bool {
	switch {
	case rank == len(q):
		return yield(q)
	case place >= len(q[rank]):
		return q.permute(rank+1, 0, yield)
	}
	mine := q[rank]
	for i := place; i < len(mine); i++ {
		mine[place], mine[i] = mine[i], mine[place]
		more := q.permute(rank, place+1, yield)
		mine[place], mine[i] = mine[i], mine[place]
		if !more {
			return false
		}
	}
	return true
}

// deadlocks runs the queues: a kernel ends when it is at the head on all its ranks.
func (q queues) deadlocks(groups []overlap.Group) bool {
	q = slices.Clone(q)
	for range groups {
		ended := -1
		for kernel, g := range groups {
			if !slices.ContainsFunc(g, func(rank int) bool { return len(q[rank]) == 0 || q[rank][0] != kernel }) {
				ended = kernel
				break
			}
		}
		if ended < 0 {
			return true
		}
		for _, rank := range groups[ended] {
			q[rank] = q[rank][1:]
		}
	}
	return false
}

func canDeadlock(groups []overlap.Group) bool {
	for q := range orders(groups) {
		if q.deadlocks(groups) {
			return true
		}
	}
	return false
}

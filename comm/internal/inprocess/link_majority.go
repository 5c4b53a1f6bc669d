package inprocess

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/segalloc/segalloc/comm"
)

// vote is the one majority meeting of a key. It is kept, to answer the ranks that come late.
type vote struct {
	waiting map[int]bool
	result  []int
	decided chan struct{} // closed once result is set
}

// MeetMajority counts every member, since no rank of a process ends alone.
func (l link) MeetMajority(ctx context.Context, key string, members []int, patience time.Duration) ([]int, error) {
	v := l.attend(key, len(members))
	expired := false
	select {
	case <-v.decided:
	case <-ctx.Done():
	case <-time.After(patience):
		expired = true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if v.result == nil && expired && 2*len(v.waiting) > len(members) {
		v.decide()
	}
	if v.result != nil {
		if !slices.Contains(v.result, l.rank) {
			return nil, l.late(v.result)
		}
		return slices.Clone(v.result), nil
	}
	missing := slices.DeleteFunc(slices.Clone(members), func(member int) bool { return v.waiting[member] })
	delete(v.waiting, l.rank)
	if expired {
		return nil, fmt.Errorf("%w: %d of %d ranks, without ranks %v", comm.ErrNoMajority, len(members)-len(missing), len(members), missing)
	}
	return nil, fmt.Errorf("waiting for ranks %v: %w", missing, context.Cause(ctx))
}

// attend adds this rank to those that wait, and decides if it is the last of size.
func (l link) attend(key string, size int) *vote {
	l.mu.Lock()
	defer l.mu.Unlock()
	v := l.votes[key]
	if v == nil {
		v = &vote{waiting: map[int]bool{}, decided: make(chan struct{})}
		l.votes[key] = v
	}
	if v.result == nil {
		v.waiting[l.rank] = true
		if len(v.waiting) == size {
			v.decide()
		}
	}
	return v
}

// decide makes the ranks that are waiting the result. It needs the hub's lock.
func (v *vote) decide() {
	v.result = slices.Sorted(maps.Keys(v.waiting))
	v.waiting = nil
	close(v.decided)
}

// Package inprocess is a [comm.Link] between ranks in one process, where none can die alone.
package inprocess

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/internal/poll"
)

// Links returns the link of each of size ranks.
func Links(size int) []comm.Link {
	h := &hub{size: size, calls: map[caller]int{}, meetings: map[occasion]*meeting{}, votes: map[string]*vote{}, groups: map[string]*group{}}
	links := make([]comm.Link, size)
	for rank := range links {
		links[rank] = link{h, rank}
	}
	return links
}

type hub struct {
	size int

	mu       sync.Mutex
	calls    map[caller]int
	meetings map[occasion]*meeting
	votes    map[string]*vote
	groups   map[string]*group
}

type caller struct {
	key  string
	rank int
}

type occasion struct {
	key string
	nth int
}

type meeting struct {
	data  map[int][]byte // changed until over
	calls int
	over  chan struct{}
	err   error // why it was called off
}

type group struct {
	followers map[int]func(comm.PeerError)
	notice    *comm.PeerError
}

type link struct {
	*hub
	rank int
}

func (l link) Rank() int { return l.rank }
func (l link) Size() int { return l.size }

func (l link) Meet(ctx context.Context, key string, members []int, patience time.Duration, data []byte) (map[int][]byte, error) {
	m := l.arrive(key, len(members), data)
	var expired <-chan time.Time
	if patience > 0 {
		expired = time.After(patience)
	}
	closing := false
	select {
	case <-m.over:
	case <-ctx.Done():
	case <-expired:
		closing = true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !poll.IsClosed(m.over) {
		if !closing {
			missing := slices.DeleteFunc(slices.Clone(members), func(member int) bool { _, came := m.data[member]; return came })
			err := fmt.Errorf("waiting for ranks %v: %w", missing, context.Cause(ctx))
			if patience > 0 {
				delete(m.data, l.rank)
				return nil, err
			}
			m.err = fmt.Errorf("rank %d gave up %w", l.rank, err)
		}
		close(m.over)
	}
	if m.err != nil {
		return nil, m.err
	}
	if _, came := m.data[l.rank]; !came {
		return nil, l.late(slices.Sorted(maps.Keys(m.data)))
	}
	return maps.Clone(m.data), nil
}

func (l link) late(others []int) error {
	return fmt.Errorf("rank %d came too late, and ranks %v have gone on without it", l.rank, others)
}

func (l link) arrive(key string, size int, data []byte) *meeting {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.calls[caller{key, l.rank}]++
	at := occasion{key, l.calls[caller{key, l.rank}]}
	m := l.meetings[at]
	if m == nil {
		m = &meeting{data: map[int][]byte{}, over: make(chan struct{})}
		l.meetings[at] = m
	}
	if m.calls++; m.calls == size {
		delete(l.meetings, at)
	}
	if !poll.IsClosed(m.over) {
		if m.data[l.rank] = slices.Clone(data); len(m.data) == size {
			close(m.over)
		}
	}
	return m
}

// group needs l.mu.
func (l link) group(name string) *group {
	if l.groups[name] == nil {
		l.groups[name] = &group{followers: map[int]func(comm.PeerError){}}
	}
	return l.groups[name]
}

func (l link) Follow(name string, _ []int, ended func(comm.PeerError)) (stop func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	g := l.group(name)
	if g.notice != nil {
		ended(*g.notice)
	} else {
		g.followers[l.rank] = ended
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if delete(g.followers, l.rank); len(g.followers) == 0 && g.notice == nil && l.groups[name] == g {
			delete(l.groups, name)
		}
	}
}

// Leased is always true, since Announce tells every member before it returns.
func (link) Leased([]int) (bool, error) { return true, nil }

// Announce tells them under the lock, so that a second announcer does not return before the first has told all.
func (l link) Announce(_ context.Context, name string, _ []int, notice comm.PeerError) {
	l.mu.Lock()
	defer l.mu.Unlock()
	g := l.group(name)
	if g.notice != nil {
		return
	}
	g.notice = &notice
	for rank, ended := range g.followers {
		if rank != l.rank {
			ended(notice)
		}
	}
	clear(g.followers)
}

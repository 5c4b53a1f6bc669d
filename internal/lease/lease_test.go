package lease

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryTransitionOfALease(t *testing.T) {
	type after [Ended + 1]State // The index is the state before the step.
	changes := func(step func(*Lease)) func(*Lease) bool {
		return func(l *Lease) bool {
			before := l.State()
			step(l)
			return l.State() != before
		}
	}
	for name, c := range map[string]struct {
		step func(*Lease) bool
		want after
	}{
		"Claim":          {(*Lease).Claim, after{Claimed, Claimed, Abandoned, Ended}},
		"Lapse":          {(*Lease).Lapse, after{Ended, Claimed, Abandoned, Ended}},
		"Abandon":        {changes((*Lease).Abandon), after{Offered, Abandoned, Abandoned, Ended}},
		"EndIfAbandoned": {(*Lease).EndIfAbandoned, after{Offered, Claimed, Ended, Ended}},
		"Release":        {changes((*Lease).Release), after{Ended, Ended, Ended, Ended}},
	} {
		for from := range Ended + 1 {
			var toldIn []State
			var l *Lease
			l = New(new(Holder), Segment{}, false, func() { toldIn = append(toldIn, l.State()) })
			l.state.Store(uint32(from))
			assert.Equal(t, c.want[from] != from, c.step(l), "%s from state %d", name, from)
			assert.Equal(t, c.want[from], l.State(), "%s from state %d", name, from)
			if name == "Release" {
				assert.Equal(t, []State{Ended}, toldIn)
			} else {
				assert.Empty(t, toldIn, name)
			}
		}
	}
}

func TestEitherAClaimOrALapseWinsARace(t *testing.T) {
	for range 1000 {
		l := New(new(Holder), Segment{}, false, nil)
		claimed := make(chan bool)
		go func() { claimed <- l.Claim() }()
		lapsed := l.Lapse()
		require.NotEqual(t, lapsed, <-claimed)
	}
}

// watcher is asked only whether it is ready.
type watcher struct {
	Watcher
	ready bool
}

func (*watcher) Needs(*Lease) bool            { return false }
func (w *watcher) Ready(context.Context) bool { return w.ready }

func TestAWatcherIsSeedingWhileItIsBusyAndHasSeedsToAnswer(t *testing.T) {
	w := new(watcher)
	h := &Holder{Watcher: w}
	offer := func(seed bool) *Lease { return New(h, Segment{}, seed, func() {}) }
	offer(false).Claim()
	offer(false)
	assert.False(t, h.Seeding())

	first, second, third := offer(true), offer(true), offer(true)
	first.Claim()
	first.Release()
	second.Lapse()
	assert.True(t, h.Seeding())
	w.ready = true
	assert.False(t, h.Seeding())
	w.ready = false
	third.Release()
	assert.False(t, h.Seeding())
}

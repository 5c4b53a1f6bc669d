package comm_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/comm/overlap"
)

func planOf(t *testing.T, collectives ...[]overlap.Group) *overlap.Plan {
	var list []overlap.Collective
	for _, groups := range collectives {
		list = append(list, overlap.Collective{Groups: groups})
	}
	p, err := overlap.NewPlan(list...)
	require.NoError(t, err)
	return p
}

func (a actor) call() comm.Call {
	return comm.Call{Comm: a.Comm, Ops: []comm.Op{reduction(a.stage.block(8))}}
}

func TestAStepRunsSideBySideAndTheNextWaits(t *testing.T) {
	s := newStage(t)
	a, b := s.group(comm.WithMembers(0, 1)), s.group(comm.WithMembers(0, 2))
	all, outside := s.attach(newFakeEngine(0, 3), comm.Unordered()), s.group()
	plan := planOf(t, []overlap.Group{{0, 1}}, []overlap.Group{{3, 4}}, []overlap.Group{{0, 2}}, []overlap.Group{{0, 1, 2}})
	require.Equal(t, [][]int{{0, 1, 2}, {3}}, plan.Steps())
	run := func() []*comm.Work {
		works, err := comm.Run(t.Context(), plan, a.call(), comm.Call{}, b.call(), all.call())
		require.NoError(t, err)
		require.Nil(t, works[1])
		return works
	}
	for _, order := range [][2]int{{0, 2}, {2, 0}} {
		works, actors := run(), []actor{0: a, 2: b}
		after := outside.start()
		outside.fakeEngine.finish()
		actors[order[0]].fakeEngine.finish()
		all.fakeEngine.finish()
		assert.True(t, done(t, works[order[0]]))
		assert.False(t, done(t, works[3]) || done(t, after))
		actors[order[1]].fakeEngine.finish()
		assert.True(t, done(t, works[3]) && done(t, after))
	}

	outside.start()
	works := run()
	after := outside.start()
	a.fakeEngine.finish()
	b.fakeEngine.finish()
	assert.False(t, done(t, works[0]) || done(t, works[2]), "all of the first step waits for earlier work")
	outside.fakeEngine.finish()
	outside.fakeEngine.finish()
	assert.False(t, done(t, after), "and later work for the last")
	all.fakeEngine.finish()

	var steps []uint64
	for _, op := range a.Dump().Ops[:4] {
		steps = append(steps, op.Step)
	}
	assert.Equal(t, []uint64{1, 1, 2, 3}, steps)
}

func TestPlansRunToTheEnd(t *testing.T) {
	for name, c := range map[string]struct {
		size        int
		collectives [][]overlap.Group
	}{
		"triangle": {3, [][]overlap.Group{{{0, 1}}, {{1, 2}}, {{2, 0}}}},
		"grid":     {4, [][]overlap.Group{{{0, 1}, {2, 3}}, {{0, 2}, {1, 3}}}},
	} {
		t.Run(name, func(t *testing.T) {
			w, plan := newWorld(t, c.size), planOf(t, c.collectives...)
			require.Len(t, plan.Steps(), 2)
			calls := make([][]comm.Call, c.size)
			for member := range calls {
				calls[member] = make([]comm.Call, plan.Len())
			}
			for i, groups := range c.collectives {
				for _, members := range groups {
					for rank, part := range w.groupWith(members) {
						calls[members[rank]][i] = comm.Call{Comm: part, Ops: []comm.Op{reduction(w.block(members[rank], 8))}}
					}
				}
			}
			var works []*comm.Work
			for _, mine := range slices.Backward(calls) {
				some, err := comm.Run(t.Context(), plan, mine...)
				require.NoError(t, err)
				works = append(works, some...)
			}
			w.finish(works, nil)
			var dumps []*flight.Dump
			for member, mine := range calls {
				for _, call := range mine {
					if call.Comm != nil {
						w.expect(member, call.Ops[0].Recv, maskOf(call.Comm.Members()))
						dumps = append(dumps, call.Comm.Dump())
					}
				}
			}
			assert.Empty(t, flight.Analyze(dumps...).Findings)
		})
	}
}

func TestAStepFailsIfItReadsTheResultOfWorkThatFailed(t *testing.T) {
	for name, failsEarly := range map[string]bool{"before it is issued": true, "while it runs": false} {
		t.Run(name, func(t *testing.T) {
			s := newStage(t)
			row, reader, bystander := s.group(comm.WithMembers(0, 1)), s.group(comm.WithMembers(0, 2)), s.group(comm.WithMembers(0, 3))
			plan, err := overlap.NewPlan(
				overlap.Collective{Groups: []overlap.Group{{0, 1}}},
				overlap.Collective{Groups: []overlap.Group{{0, 2}}, After: []int{0}},
				overlap.Collective{Groups: []overlap.Group{{0, 3}}, After: []int{0}})
			require.NoError(t, err)
			first := row.call()
			if failsEarly {
				row.Fail(errEngine)
			}
			works, err := comm.Run(t.Context(), plan, first, comm.Call{Comm: reader.Comm, Ops: first.Ops}, bystander.call())
			if !failsEarly {
				require.NoError(t, err)
				reader.fakeEngine.finish()
				row.Fail(errEngine)
				assert.ErrorIs(t, works[1].Wait(t.Context()), errEngine)
			}
			assert.ErrorIs(t, reader.Err(), errEngine)
			bystander.fakeEngine.finish()
			assert.NoError(t, works[2].Wait(t.Context()))
		})
	}
}

func TestCallsThatDoNotFitAPlanAreRefused(t *testing.T) {
	s := newStage(t)
	a, b := s.group(comm.WithMembers(0, 1)), s.group(comm.WithMembers(0, 2))
	elsewhere, another := newStage(t).group(comm.WithMembers(0, 2)), s.group(comm.WithMembers(2, 0))
	plan, shared := planOf(t, []overlap.Group{{0, 1}}, []overlap.Group{{0, 2}}), a.call()
	for want, calls := range map[string][]comm.Call{
		"1 calls for a plan of 2":                          {a.call()},
		"planned for the group [0 1], and the call is on":  {b.call(), a.call()},
		"planned for the group [0 2], and the call is on ": {a.call(), {}},
		"not the same member":                              {a.call(), another.call()},
		"on the same device":                               {a.call(), elsewhere.call()},
		"and one writes it":                                {shared, {Comm: b.Comm, Ops: shared.Ops}},
		"no communicator":                                  {a.call(), {Ops: shared.Ops}},
		"unknown operation":                                {a.call(), {Comm: b.Comm, Ops: []comm.Op{{}}}},
	} {
		_, err := comm.Run(t.Context(), plan, calls...)
		assert.ErrorIs(t, err, alloc.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	assert.ErrorIs(t, second(comm.Run(t.Context(), nil)), alloc.ErrInvalid)
	assert.ErrorIs(t, second(comm.Together(t.Context(), a.call(), comm.Call{})), alloc.ErrInvalid)
	assert.Empty(t, a.Dump().Ops)
	assert.NoError(t, errors.Join(a.Err(), b.Err()))
}

// On a simulated device, a launch of package local blocks until its peers launch too.
func TestTogetherDrivesRanksWhoseLaunchesBlock(t *testing.T) {
	devices, err := segalloc.OpenAll(segalloc.Sim, 3)
	require.NoError(t, err)
	g, err := local.New(t.Context(), devices.Hooks(), comm.WithTimeout(time.Minute))
	require.NoError(t, err)
	w := world{devices, t}
	var calls []comm.Call
	for rank, c := range g {
		calls = append(calls, comm.Call{Comm: c, Ops: []comm.Op{reduction(w.block(rank, 8))}})
	}
	w.finish(comm.Together(t.Context(), calls...))

	// A rank that cannot issue its call must not leave the others blocked.
	require.NoError(t, devices[1].DefaultPool().Pause(t.Context(), alloc.KeepContents))
	_, err = comm.Together(t.Context(), calls...)
	assert.ErrorIs(t, err, alloc.ErrPaused)
	assert.NotErrorIs(t, err, comm.ErrTimeout)
	require.NoError(t, g.Abort(t.Context()))
	assert.NoError(t, devices.Close())
}

func TestEachReturnsTheFirstFailureAndEndsTheRest(t *testing.T) {
	g := newWorld(t, 3).groupWith([]int{0, 1, 2})
	assert.Equal(t, errEngine, g.Each(t.Context(), func(ctx context.Context, c *comm.Comm) error {
		if c.Rank() == 1 {
			return errEngine
		}
		<-ctx.Done()
		return ctx.Err()
	}))
	assert.ErrorIs(t, g.Each(t.Context(), nil), alloc.ErrInvalid)
}

func TestRanksThatAreCalledInTurnTimeOutAndSayWhy(t *testing.T) {
	devices, err := segalloc.OpenAll(segalloc.Sim, 2)
	require.NoError(t, err)
	g, err := local.New(t.Context(), devices.Hooks(), comm.WithTimeout(20*time.Millisecond))
	require.NoError(t, err)
	_, err = g[0].Batch(t.Context(), nil, reduction(world{devices, t}.block(0, 8)))
	assert.ErrorIs(t, err, comm.ErrTimeout)
	assert.ErrorContains(t, err, "comm.Together")
	require.NoError(t, g.Abort(t.Context()))
	assert.NoError(t, devices.Close())
}

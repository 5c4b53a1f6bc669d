package commtest

import (
	"bytes"
	"errors"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
	"github.com/segalloc/segalloc/comm/overlap"
	"github.com/segalloc/segalloc/device"
)

// holds checks that b's segment is registered with the group.
func (f fixture) holds(b alloc.Block) {
	seg, err := f.mem.SegmentOf(b)
	require.NoError(f, err)
	assert.Contains(f, f.c.Segments(), seg)
}

// members returns those of the ranks that are chosen.
func (f fixture) members(chosen func(rank int) bool) (members []int) {
	for rank, member := range f.c.Members() {
		if chosen(rank) {
			members = append(members, member)
		}
	}
	return members
}

// split reverses the order, and leaves out the second rank.
func split(f fixture) {
	early := f.block(f.large())
	var options []comm.Option
	_, timed := f.mem.Device().(device.Timer)
	if timed {
		options = append(options, comm.WithTiming())
	}
	color := func(rank int) int {
		if rank == 1 {
			return comm.NoColor
		}
		return rank / 3
	}
	child := f.on(f.c.Split(f.ctx, color(f.rank), -f.rank, options...))
	if f.rank == 1 {
		assert.Nil(f, child.c)
	} else {
		want := f.members(func(rank int) bool { return color(rank) == color(f.rank) })
		slices.Reverse(want)
		assert.Equal(f, want, child.c.Members())
		assert.NotEqual(f, f.c.ID(), child.c.ID())
		child.holds(early)
		w := child.finish(child.c.Broadcast(f.ctx, f.fill(early, pattern(f.large(), want[child.rank])), 0, f.s))
		f.expect(early, pattern(f.large(), want[0]))
		took, ok := w.Duration()
		assert.Equal(f, timed, ok && took > 0, "took %v", took)
		child.sums()
	}
	f.sums()
}

// shrink drops the first rank, which takes no part.
func shrink(f fixture) {
	if early := f.block(1); f.rank > 0 {
		child := f.on(f.c.Shrink(f.ctx, []int{0}))
		assert.Equal(f, f.c.Members()[1:], child.c.Members())
		child.holds(early)
		child.sums()
	}
	f.sums()
}

// plan reduces along the rows of a grid that is two ranks wide, beside a broadcast
// down its first column; and then the whole group, which can overlap with neither.
func plan(f fixture) {
	inColumn := func(rank int) bool { return rank%2 == 0 }
	color := comm.NoColor
	if inColumn(f.rank) {
		color = 0
	}
	row, column := f.on(f.c.Split(f.ctx, f.rank/2, 0)), f.on(f.c.Split(f.ctx, color, 0))
	var rows overlap.Collective
	for first := 0; first < f.size; first += 2 {
		rows.Groups = append(rows.Groups, f.members(func(rank int) bool { return rank/2 == first/2 }))
	}
	p, err := overlap.NewPlan(rows,
		overlap.Collective{Groups: []overlap.Group{f.members(inColumn)}},
		overlap.Collective{Groups: []overlap.Group{f.c.Members()}, After: []int{0}})
	require.NoError(f, err)
	if f.size > 1 {
		require.Equal(f, [][]int{{0, 1}, {2}}, p.Steps())
	}

	n := f.large()
	for round := range 3 {
		sum, told := f.holding(bytes.Repeat([]byte{byte(round + f.rank)}, n)), f.holding(pattern(n, round, f.rank))
		all := f.block(n * f.size)
		calls := []comm.Call{
			{Comm: row.c, After: f.s, Ops: []comm.Op{{Kind: comm.AllReduce, Send: sum, Recv: sum, Type: comm.Uint8}}},
			{},
			{Comm: f.c, After: f.s, Ops: []comm.Op{{Kind: comm.AllGather, Send: sum, Recv: all}}},
		}
		if inColumn(f.rank) {
			calls[1] = comm.Call{Comm: column.c, After: f.s, Ops: []comm.Op{{Kind: comm.Broadcast, Recv: told}}}
		}
		works, err := comm.Run(f.ctx, p, calls...)
		require.NoError(f, err)
		f.finish(works[2], nil)
		f.expect(all, f.joined(func(rank int) []byte {
			total := round + rank
			if rank^1 < f.size {
				total += round + (rank ^ 1)
			}
			return bytes.Repeat([]byte{byte(total)}, n)
		}))
		if inColumn(f.rank) {
			f.expect(told, pattern(n, round, 0))
		}
	}
}

// skippedCall has the last rank make its call only after the others have given up.
func skippedCall(f fixture) {
	if f.size == 1 {
		f.Skip("one rank")
	}
	const timeout = 2 * time.Second // the first collective has to connect within it
	child := f.on(f.c.Split(f.ctx, 0, 0, comm.WithTimeout(timeout), comm.WithDumpDir(f.TempDir())))
	n := f.large()
	send, recv := f.block(n), f.block(n*f.size)
	child.finish(child.c.AllGather(f.ctx, send, recv, f.s))
	late := f.rank == f.size-1
	if late {
		select {
		case <-child.c.Done():
		case <-time.After(15 * timeout):
			require.Fail(f, "this rank has not heard that the others aborted")
		}
	}
	w, err := child.c.AllGather(f.ctx, send, recv, f.s)
	if err == nil {
		err = w.Wait(f.ctx)
	}
	var aborted *comm.AbortError
	require.ErrorAs(f, err, &aborted)
	_, told := errors.AsType[*comm.PeerError](err)
	assert.True(f, told || errors.Is(err, comm.ErrTimeout) && !late, "%v", err)
	assert.FileExists(f, aborted.Dump)
	require.NoError(f, child.c.Abort(f.ctx))
	assert.Empty(f, child.c.Segments())

	dump := child.c.Dump()
	i := slices.IndexFunc(dump.Groups, func(g flight.Group) bool { return g.ID == child.c.ID() })
	require.GreaterOrEqual(f, i, 0)
	assert.Equal(f, late, dump.Groups[i].Collectives == 1)
	f.sums()
}

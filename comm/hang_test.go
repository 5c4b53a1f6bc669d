package comm_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/flight"
)

// verdict lets the watchdogs fire, and returns the first finding from the files that they write.
func verdict(t *testing.T, failing comm.Ranks) flight.Finding {
	time.Sleep(2 * timeout)
	var dumps []*flight.Dump
	for _, c := range failing {
		dumps = append(dumps, readDump(t, c.Err()))
	}
	report := flight.Analyze(dumps...)
	require.NotEmpty(t, report.Findings, report)
	t.Log(report)
	f := report.Findings[0]
	return flight.Finding{Kind: f.Kind, Sequence: f.Sequence, Suspects: f.Suspects, Skipped: f.Skipped}
}

func TestDumpsExplainAHang(t *testing.T) {
	type script func(w world, rank int) []comm.Op
	for name, c := range map[string]struct {
		script script
		want   flight.Finding
	}{
		"a rank skips a call and idles": {func(w world, rank int) []comm.Op {
			if rank == 1 {
				return nil
			}
			return []comm.Op{reduction(w.block(rank, 8))}
		}, flight.Finding{Kind: flight.Absent, Sequence: 2, Suspects: []int{1}, Skipped: true}},
		"a rank skips a call and goes on": {func(w world, rank int) []comm.Op {
			ops := []comm.Op{reduction(w.block(rank, 8)), {Kind: comm.Broadcast, Recv: w.block(rank, 16)}, {Kind: comm.Barrier}}
			return ops[rank/2:]
		}, flight.Finding{Kind: flight.Mismatch, Sequence: 2, Suspects: []int{2}, Skipped: true}},
		"a size differs": {func(w world, rank int) []comm.Op {
			return []comm.Op{reduction(w.block(rank, []int{16, 8, 8}[rank]))}
		}, flight.Finding{Kind: flight.Mismatch, Sequence: 2, Suspects: []int{0}}},
		"a send has no receive": {func(w world, rank int) []comm.Op {
			send := comm.Op{Kind: comm.Send, Send: w.block(rank, 8), Peer: 2}
			return [][]comm.Op{{send, send}, nil, {{Kind: comm.Recv, Recv: w.block(rank, 8)}}}[rank]
		}, flight.Finding{Kind: flight.Unmatched, Sequence: 2, Suspects: []int{2}}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, 3)
				g := w.group(0, 1, 2)
				w.sums(g)
				// An engine that sees a mismatch fails at once, so it starts only when all is issued.
				issued := w.hold()
				for rank, member := range g {
					for _, op := range c.script(w, rank) {
						require.NoError(t, second(member.Batch(t.Context(), nil, op)))
					}
				}
				issued()
				assert.Equal(t, c.want, verdict(t, g))
			})
		})
	}
}

func TestDumpsShowRanksThatDisagreeOnTheOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 2)
		a, b := w.group(0, 1), w.groupWith([]int{0, 1}, comm.WithTimeout(time.Hour))
		var works []*comm.Work
		for _, c := range []*comm.Comm{a[0], b[0], b[1], a[1]} {
			work, err := c.Batch(t.Context(), nil, reduction(w.block(c.Rank(), 8)))
			require.NoError(t, err)
			works = append(works, work)
		}
		assert.Equal(t, flight.Order, verdict(t, a).Kind)
		assert.NoError(t, errors.Join(outcome(works[1]), outcome(works[2])), "the abort frees the other group")
	})
}

func TestUnorderedGroupsMayBeIssuedInAnyOrder(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.group(0, 1), w.groupWith([]int{0, 1}, comm.Unordered())
	var calls []comm.Call
	for _, c := range []*comm.Comm{a[0], b[0], b[1], a[1]} {
		calls = append(calls, comm.Call{Comm: c, Ops: []comm.Op{reduction(w.block(c.Rank(), 8))}})
	}
	w.finish(comm.Together(t.Context(), calls...))
	report := flight.Analyze(a[0].Dump(), a[1].Dump())
	assert.Empty(t, report.Findings)
	assert.Equal(t, 2, report.Groups)
}

func TestTheRingKeepsTheLatestOperations(t *testing.T) {
	const extra, ring = 10, 2048
	s := newStage(t)
	gone, a := s.group(), s.group()
	require.NoError(t, second(gone.Batch(t.Context(), nil, comm.Op{Kind: comm.AllGather})))
	require.NoError(t, gone.Close(context.Background()))
	require.Len(t, a.Dump().Groups, 2)
	for range ring + extra {
		require.NoError(t, second(a.Batch(t.Context(), nil, comm.Op{Kind: comm.AllGather})))
	}
	var file bytes.Buffer
	require.NoError(t, a.Dump().Write(&file))
	d, err := flight.Read(&file)
	require.NoError(t, err)
	assert.EqualValues(t, 1+extra, d.Dropped)
	assert.Len(t, d.Groups, 1)
	require.Len(t, d.Ops, ring)
	for i, op := range d.Ops {
		require.EqualValues(t, extra+i+1, op.Sequence)
	}
}

func TestTheApplicationsOwnWorkSaysNothingOfOtherWork(t *testing.T) {
	s := newStage(t)
	hung := s.group()
	hung.start()
	g, err := s.group().Lock(t.Context())
	require.NoError(t, errors.Join(err, g.Use(s.stream())))
	w, err := g.Unlock()
	require.NoError(t, errors.Join(err, w.Wait(t.Context())))
	assert.NotEmpty(t, flight.Analyze(hung.Dump()).Findings)
}

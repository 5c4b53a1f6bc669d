package nccl

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/pagetest"
)

// middleRank returns rank 1 of 3, and a way to slice a block that is registered with it.
func (f *fakeNCCL) middleRank() (*comm.Comm, func(offset, n device.Size) alloc.Block) {
	h := newHooks(f.t)
	whole, err := h.Allocator().Alloc(1024, nil)
	require.NoError(f.t, err)
	id, err := f.NewUniqueID()
	require.NoError(f.t, err)
	c, err := f.Create(f.t.Context(), h, id, 1, 3)
	require.NoError(f.t, err)
	f.script()
	return c, func(offset, n device.Size) alloc.Block {
		b, err := whole.Slice(offset, n)
		require.NoError(f.t, err)
		return b
	}
}

// Before RevokeVersion calls go on in the background, and the fake objects to one that does not wait.
func TestTheCallsOfEveryKind(t *testing.T) {
	for _, version := range []Version{RevokeVersion, MinVersion} {
		f := newFake(t, version)
		c, at := f.middleRank()
		x, mine, three, other := at(100, 8), at(8, 8), at(0, 24), at(200, 24)
		f.base = three.Ptr()
		type ops = []comm.Op
		for _, row := range []struct {
			ops  ops
			want string // counts, then NCCL's numbers for the type, the reduction and the peer
		}{
			{ops{{Kind: comm.AllReduce, Send: x, Recv: mine, Type: comm.BFloat16, Reduction: comm.Average}}, "reduce@100@8[4 9 4]"},
			{ops{{Kind: comm.AllReduce, Send: x, Recv: x, Type: comm.Bool, Reduction: comm.Sum}}, "reduce@100@100[8 1 2]"},
			{ops{{Kind: comm.AllReduce, Send: x, Recv: x, Type: comm.Bool, Reduction: comm.Product}}, "reduce@100@100[8 1 3]"},
			{ops{{Kind: comm.AllGather, Send: mine, Recv: three, Type: comm.Int64}}, "gather@8@0[8 1]"},
			{ops{{Kind: comm.ReduceScatter, Send: three, Recv: x, Type: comm.Float32, Reduction: comm.Min}}, "scatter@0@100[2 7 3]"},
			{ops{{Kind: comm.Broadcast, Send: mine, Recv: x, Peer: 2}}, "broadcast@100@100[8 1 2]"},
			{ops{{Kind: comm.Broadcast, Send: mine, Recv: x, Peer: 1}}, "broadcast@8@100[8 1 1]"},
			{ops{{Kind: comm.Reduce, Send: x, Recv: mine, Type: comm.Int32, Reduction: comm.Product, Peer: 2}}, "rooted@100@null[2 2 1 2]"},
			{ops{{Kind: comm.Reduce, Send: x, Recv: mine, Type: comm.Int32, Peer: 1}}, "rooted@100@8[2 2 0 1]"},
			{ops{{Kind: comm.Gather, Send: x, Peer: 2}}, "send@100[8 1 2]"},
			{ops{{Kind: comm.Gather, Send: x, Recv: three, Peer: 1}}, "( recv@0[8 1 0] send@100[8 1 1] recv@8[8 1 1] recv@16[8 1 2] )"},
			{ops{{Kind: comm.Gather, Send: mine, Recv: three, Peer: 1}}, "( recv@0[8 1 0] recv@16[8 1 2] )"},
			{ops{{Kind: comm.Scatter, Recv: x}}, "recv@100[8 1 0]"},
			{ops{{Kind: comm.Scatter, Send: three, Recv: x, Peer: 1}}, "( send@0[8 1 0] send@8[8 1 1] recv@100[8 1 1] send@16[8 1 2] )"},
			{ops{{Kind: comm.AllToAll, Send: three, Recv: other}},
				"( send@0[8 1 0] recv@200[8 1 0] send@8[8 1 1] recv@208[8 1 1] send@16[8 1 2] recv@216[8 1 2] )"},
			{ops{{Kind: comm.Permute, Send: x, Recv: mine, Pairs: []comm.Pair{{From: 0, To: 1}, {From: 1, To: 2}}}}, "( recv@8[8 1 0] send@100[8 1 2] )"},
			{ops{{Kind: comm.Permute, Recv: mine, Pairs: []comm.Pair{{From: 0, To: 2}}}}, ""},
			{ops{{Kind: comm.Send, Send: x, Peer: 2}, {Kind: comm.AllGather}, {Kind: comm.Recv, Recv: three}}, "( send@100[8 1 2] recv@0[24 1 0] )"},
			{ops{{Kind: comm.AllReduce, Send: x, Recv: x, Type: comm.Float16, Reduction: comm.ScaledSum, Scale: 0.25}},
				"scale[0.25 1] reduce@100@100[4 6 77] unscale[77]"},
			{ops{
				{Kind: comm.AllReduce, Send: x, Recv: x, Type: comm.Int32, Reduction: comm.ScaledSum, Scale: -3},
				{Kind: comm.ReduceScatter, Send: three, Recv: mine, Type: comm.Float64, Reduction: comm.ScaledSum, Scale: 1.5},
			}, "( scale[-3 1] reduce@100@100[2 2 77] scale[1.5 1] scatter@0@8[1 8 77] ) unscale[77] unscale[77]"},
		} {
			w, err := c.Batch(t.Context(), nil, row.ops...)
			require.NoError(t, err, row.want)
			require.NoError(t, w.Wait(t.Context()))
			assert.Equal(t, row.want, strings.Join(f.script(), " "), version)
		}
		f.base = 0
		require.NoError(t, c.Barrier(t.Context(), nil))
		assert.Equal(t, []string{"reduce[1 1 2]"}, f.script())
	}
}

// The fake moves no bytes, so it cannot run the conformance suite. It shows which memory NCCL is given.
func TestNCCLNeverSeesABlockThatSpansPages(t *testing.T) {
	f, h := newFake(t, RevokeVersion), newHooks(t)
	a := h.Allocator()
	first, second := pagetest.Spanning(t, a, a.DefaultPool(), nil), pagetest.Spanning(t, a, a.DefaultPool(), nil)
	x, y := pagetest.Across(t, a, first, 64), pagetest.Across(t, a, second, 64)
	threeX, threeY := pagetest.Across(t, a, first, 3*64), pagetest.Across(t, a, second, 3*64)
	id, err := f.NewUniqueID()
	require.NoError(t, err)
	c, err := f.Create(t.Context(), h, id, 1, 3)
	require.NoError(t, err)
	pages := c.Segments()

	for _, op := range []comm.Op{
		{Kind: comm.AllReduce, Send: x, Recv: x},
		{Kind: comm.AllGather, Send: x, Recv: threeY},
		{Kind: comm.ReduceScatter, Send: threeX, Recv: y},
		{Kind: comm.Broadcast, Recv: x, Peer: 1},
		{Kind: comm.Reduce, Send: x, Recv: y, Peer: 1},
		{Kind: comm.Gather, Send: x, Recv: threeY, Peer: 1},
		{Kind: comm.Scatter, Send: threeX, Recv: y, Peer: 1},
		{Kind: comm.AllToAll, Send: threeX, Recv: threeY},
		{Kind: comm.Permute, Send: x, Recv: y, Pairs: []comm.Pair{{From: 0, To: 1}, {From: 1, To: 2}}},
		{Kind: comm.Send, Send: x},
		{Kind: comm.Recv, Recv: y},
	} {
		f.buffers = nil
		w, err := c.Batch(t.Context(), nil, op)
		require.NoError(t, err, op.Kind)
		require.NoError(t, w.Wait(t.Context()))
		require.NotEmpty(t, f.buffers, op.Kind)
		for _, p := range f.buffers {
			seg, _, _ := a.Lookup(p)
			assert.Contains(t, c.Segments(), seg, op.Kind)
			assert.NotContains(t, pages, seg, op.Kind)
		}
	}
}

func TestAnErrorInAGroupOfCallsStillEndsIt(t *testing.T) {
	for _, version := range []Version{RevokeVersion, MinVersion} {
		for failing, want := range map[string]struct{ call, script string }{
			"send": {"ncclSend", "( recv[8 1 0] send[8 1 2] )"},
			")":    {"ncclGroupEnd", "( recv[8 1 0] send[8 1 2] recv[8 1 2] )"},
		} {
			f := newFake(t, version)
			c, at := f.middleRank()
			f.locked(func() { f.results[failing] = errSystem })
			_, err := c.Batch(t.Context(), nil, comm.Op{Kind: comm.Recv, Recv: at(0, 8)},
				comm.Op{Kind: comm.Send, Send: at(8, 8), Peer: 2}, comm.Op{Kind: comm.Recv, Recv: at(16, 8), Peer: 2})
			var cause *Error
			require.ErrorAs(t, err, &cause)
			assert.ErrorIs(t, err, comm.ErrAborted)
			// The watchdog may be the first to see a call fail in the background.
			assert.Contains(t, []string{want.call, "ncclCommGetAsyncError"}, cause.Call)
			<-c.Done()
			// Without a revoke, nothing is deregistered under what may be half launched.
			end := map[Version]string{RevokeVersion: " revoke deregister abort", MinVersion: " abort"}[version]
			assert.Equal(t, want.script+end, strings.Join(f.script(), " "))
		}
	}
}

func TestAnErrorInTheBackgroundAborts(t *testing.T) {
	f := newFake(t, RevokeVersion)
	c, _ := f.middleRank()
	f.locked(func() { f.comms[1].state = errSystem })
	<-c.Done()
	var cause *Error
	require.ErrorAs(t, c.Err(), &cause)
	assert.Equal(t, "ncclCommGetAsyncError", cause.Call)
	assert.Equal(t, []string{"revoke", "deregister", "abort"}, f.script())
}

// Package commtest is the conformance suite for implementations of [comm.Engine].
package commtest

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/device"
)

// Run runs one rank's part of the suite, as subtests of t. Every rank of the group
// calls it, each in its own goroutine or process. The group stays open.
//
// The device must hold data, and the group must take the default pool. Ranks
// that the engine cannot alert by itself need a [comm.Link].
func Run(t *testing.T, c *comm.Comm) {
	for _, test := range []struct {
		name string
		run  func(fixture)
	}{
		{"every type and reduction", everyReduction},
		{"large reductions, in place and not", largeReductions},
		{"all-gather", allGather},
		{"broadcast", broadcast},
		{"gather", gather},
		{"scatter", scatter},
		{"all-to-all", allToAll},
		{"permute", permute},
		{"sends pair with receives in order", sendsInOrder},
		{"a batch exchanges uneven slices", unevenBatch},
		{"a batch mixes kinds", mixedBatch},
		{"a barrier waits for the last rank", barrier},
		{"hosts exchange bytes", exchange},
		{"mistakes are refused before anything is sent", mistakes},
		{"streams order a chain whose blocks are freed at once", chain},
		{"blocks of pools that are not taken work, on all ranks or on one", poolsThatAreNotTaken},
		{"blocks that span pages work, on all ranks or on some", spanning},
		{"split", split},
		{"shrink", shrink},
		{"a plan overlaps groups", plan},
		{"a skipped call fails every rank, and the parent lives", skippedCall},
	} {
		ok := t.Run(test.name, func(t *testing.T) {
			s, err := c.Allocator().NewStream()
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, s.Close()) })
			test.run(fixture{T: t, ctx: t.Context(), c: c, rank: c.Rank(), size: c.Size(), mem: c.Allocator(), s: s})
		})
		if !ok { // the ranks may be out of step
			assert.NoError(t, c.Abort(context.WithoutCancel(t.Context())))
			return
		}
	}
}

type fixture struct {
	*testing.T
	ctx        context.Context
	c          *comm.Comm
	rank, size int
	mem        *alloc.Allocator
	s          *alloc.Stream
	source     func(device.Size) alloc.Block // If it is not nil, blocks come from it.
}

// on returns the fixture of a child, which it closes at the end of the test.
func (f fixture) on(child *comm.Comm, err error) fixture {
	require.NoError(f, err)
	f.c = child
	if child != nil {
		f.rank = child.Rank()
		f.size = child.Size()
		f.Cleanup(func() {
			if child.Err() == nil {
				assert.NoError(f, child.Close(context.WithoutCancel(f.ctx)))
			}
			assert.Empty(f, child.Segments())
		})
	}
	return f
}

// large is a size at which NCCL uses registrations. Only a GPU is asked to move that much.
func (f fixture) large() int {
	if f.mem.Device().Info().UUID == [16]byte{} {
		return 20<<10 + 512
	}
	return 3<<20 + 512
}

const odd = 1001

// shares returns the sizes of one rank's share.
func (f fixture) shares() []int { return []int{0, odd, f.large()} }

// pattern returns bytes that differ with each seed, and from place to place.
func pattern(n int, seeds ...int) []byte {
	var key [32]byte
	for i, seed := range seeds {
		key[2*i], key[2*i+1] = byte(seed), byte(seed>>8)
	}
	data := make([]byte, n)
	_, _ = rand.NewChaCha8(key).Read(data[:min(n, 4099)]) // it cannot fail
	for done := 4099; done < n; done *= 2 {
		copy(data[done:], data[:done])
	}
	return data
}

// joined returns the patterns of every rank, one after another.
func (f fixture) joined(of func(rank int) []byte) (all []byte) {
	for rank := range f.size {
		all = append(all, of(rank)...)
	}
	return all
}

const stale = 0xee

// block returns one that the test frees, filled with what no result is.
func (f fixture) block(n int) alloc.Block {
	source := f.source
	if source == nil {
		source = f.allocate
	}
	b := source(device.Size(n))
	require.NoError(f, f.s.Fill(b, stale))
	return b
}

func (f fixture) allocate(n device.Size) alloc.Block {
	b, err := f.mem.Alloc(n, f.s)
	require.NoError(f, err)
	f.Cleanup(func() { assert.NoError(f, f.mem.Free(b)) })
	return b
}

func (f fixture) fill(b alloc.Block, data []byte) alloc.Block {
	require.NoError(f, f.s.Upload(b, data))
	return b
}

func (f fixture) holding(data []byte) alloc.Block { return f.fill(f.block(len(data)), data) }

func (f fixture) slice(b alloc.Block, i, n int) alloc.Block {
	part, err := b.Slice(device.Size(i*n), device.Size(n))
	require.NoError(f, err)
	return part
}

// part returns a block of n bytes: in place, this rank's slice of whole.
func (f fixture) part(whole alloc.Block, n int, inPlace bool) alloc.Block {
	if inPlace {
		return f.slice(whole, f.rank, n)
	}
	return f.block(n)
}

func (f fixture) finish(w *comm.Work, err error) *comm.Work {
	f.Helper()
	require.NoError(f, err)
	require.NoError(f, w.Wait(f.ctx))
	return w
}

func (f fixture) read(b alloc.Block) []byte {
	data := make([]byte, b.Size())
	require.NoError(f, f.s.Download(f.ctx, data, b))
	return data
}

func (f fixture) expect(b alloc.Block, want []byte, what ...any) {
	f.Helper()
	got := f.read(b)
	require.Len(f, got, len(want), what...)
	if bytes.Equal(got, want) {
		return
	}
	first := 0
	for got[first] == want[first] {
		first++
	}
	assert.Failf(f, "wrong bytes", "%v: byte %d of %d is %#x, not %#x", what, first, len(got), got[first], want[first])
}

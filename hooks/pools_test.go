package hooks_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/pagetest"
)

func (w *world) pool(name string, options ...alloc.PoolOption) *alloc.Pool {
	p, err := w.alloc.NewPool(name, append(options, alloc.NoSplit())...)
	require.NoError(w.t, err)
	return p
}

// fill gives each pool one more segment.
func (w *world) fill(pools ...*alloc.Pool) (blocks []alloc.Block) {
	for _, p := range pools {
		b, err := p.Alloc(20*MiB, nil)
		require.NoError(w.t, err)
		blocks = append(blocks, b)
	}
	return blocks
}

func (f *fake) pools() map[string]int {
	counts := map[string]int{}
	for _, seg := range f.Segments() {
		counts[seg.Pool]++
	}
	return counts
}

func TestTargetsTakeTheirChosenPools(t *testing.T) {
	w := newWorld(t)
	standard, plain, lent := w.alloc.DefaultPool(), w.pool("plain"), w.pool("lent", alloc.Lent())
	lockstep, invited := w.pool("lockstep", alloc.Lockstep()), w.pool("invited", alloc.ByInvitation(), alloc.Lockstep())
	all := []*alloc.Pool{standard, plain, lent, lockstep, invited, w.alloc.HostPool()}
	inLockstep := func(h *hooks.Hooks) *hooks.Hooks { return friend.Of(h).InLockstep(true) }
	cases := []struct {
		view *hooks.Hooks
		want []*alloc.Pool
	}{
		{w.hooks, all[:4]},
		{w.hooks.WithPools(), nil},
		{w.hooks.WithPools(plain, invited, plain), []*alloc.Pool{plain, invited}},
		{w.hooks.WithPools(standard), []*alloc.Pool{standard, lent}},
		{w.hooks.WithAllPools(invited), all[:5]},
		{inLockstep(w.hooks), nil},
		{inLockstep(w.hooks.WithPools(invited)), []*alloc.Pool{invited}},
		{friend.Of(w.hooks.WithPools(invited)).InLockstep(false), nil},
	}
	blocks := w.fill(all...)
	var fakes []*fake
	for _, c := range cases {
		fakes = append(fakes, w.attachVia(c.view, "f"))
	}
	w.fill(all...)
	for i, c := range cases {
		want := map[string]int{}
		for _, p := range c.want {
			want[p.Name()] = 2
		}
		assert.Equal(t, want, fakes[i].pools(), i)
		for j, b := range blocks {
			assert.Equal(t, want[all[j].Name()] > 0, fakes[i].Covers(b), i)
		}
	}
}

func TestAddPool(t *testing.T) {
	w, other, ctx := newWorld(t), newWorld(t), t.Context()
	plain, lockstep := w.pool("plain"), w.pool("lockstep", alloc.Lockstep())
	view := friend.Of(w.hooks).InLockstep(false)
	free, strict := w.attachVia(w.hooks.WithPools(), "free"), w.attachVia(view, "strict")
	w.fill(plain, lockstep)
	require.NoError(t, errors.Join(free.AddPool(ctx, plain), free.AddPool(ctx, plain), strict.AddPool(ctx, lockstep)))
	w.fill(plain)
	assert.Equal(t, map[string]int{"plain": 2}, free.pools())
	assert.Equal(t, map[string]int{"lockstep": 1}, strict.pools())

	assert.ErrorContains(t, strict.AddPool(ctx, plain), "not in lockstep")
	for _, p := range []*alloc.Pool{nil, w.alloc.HostPool(), other.pool("p")} {
		assert.ErrorIs(t, free.AddPool(ctx, p), alloc.ErrInvalid)
		_, err := w.hooks.WithPools(p).Attach("f", target{new(fake)})
		assert.ErrorIs(t, err, alloc.ErrInvalid)
	}
	require.NoError(t, free.Close(ctx))
	assert.ErrorIs(t, free.AddPool(ctx, lockstep), alloc.ErrClosed)
}

func (w *world) remove(at *hooks.Attachment, p *alloc.Pool) error {
	g, err := at.Lock(w.t.Context())
	require.NoError(w.t, err)
	defer g.Unlock()
	return g.RemovePool(p)
}

// allowAgain lets the fakes register the segments under the blocks a second time.
func (w *world) allowAgain(blocks ...alloc.Block) {
	for _, b := range blocks {
		w.forget(b.Ptr())
	}
}

func TestRemovePool(t *testing.T) {
	w, ctx := newWorld(t), t.Context()
	gone, kept := w.pool("gone"), w.pool("kept")
	f, all := w.attachVia(w.hooks.WithPools(kept), "f"), w.attach("all")
	require.NoError(t, f.AddPool(ctx, gone))
	blocks := w.fill(gone, gone, kept)
	w.script()
	require.NoError(t, errors.Join(w.remove(f.Attachment, gone), w.remove(f.Attachment, gone), w.remove(all.Attachment, gone)))
	assert.Equal(t, []string{"f deregister 1", "f deregister 2"}, w.script())
	assert.False(t, f.Covers(blocks[0]))
	w.fill(gone)
	assert.Equal(t, map[string]int{"kept": 1}, f.pools())
	assert.Equal(t, map[string]int{"gone": 3, "kept": 1}, all.pools())

	w.allowAgain(blocks...)
	require.NoError(t, f.AddPool(ctx, gone))
	assert.Equal(t, all.pools(), f.pools())
}

func TestLentPoolsAreRemovedWithTheDefaultPool(t *testing.T) {
	w := newWorld(t)
	standard, lent, named := w.alloc.DefaultPool(), w.pool("lent", alloc.Lent()), w.pool("named", alloc.Lent())
	f := w.attachVia(w.hooks.WithPools(standard, named), "f")
	w.fill(standard, lent, named)
	require.NoError(t, w.remove(f.Attachment, lent))
	assert.Len(t, f.Segments(), 3)
	require.NoError(t, w.remove(f.Attachment, standard))
	assert.Equal(t, map[string]int{"named": 1}, f.pools())
}

func TestRemovePoolTellsPoolsOfOneNameApart(t *testing.T) {
	w, other := newWorld(t), newWorld(t)
	old := w.pool("p")
	f := w.attachVia(w.hooks.WithPools(old), "f")
	require.NoError(t, old.Close())
	p := w.pool("p")
	require.NoError(t, f.AddPool(t.Context(), p))
	w.fill(p)
	assert.NoError(t, w.remove(f.Attachment, old))
	for _, bad := range []*alloc.Pool{nil, w.alloc.HostPool()} {
		assert.ErrorIs(t, w.remove(f.Attachment, bad), alloc.ErrInvalid)
	}
	assert.ErrorIs(t, w.remove(f.Attachment, other.pool("p")), alloc.ErrForeign)
	assert.ErrorIs(t, hooks.Guard{}.RemovePool(p), alloc.ErrInvalid)
	assert.Equal(t, map[string]int{"p": 1}, f.pools())
}

func TestRemovePoolStopsAtAFailure(t *testing.T) {
	w := newWorld(t)
	p := w.pool("p")
	f := w.attachVia(w.hooks.WithPools(p), "f")
	w.fill(p, p)
	w.script()
	w.failAt("f deregister")
	assert.ErrorIs(t, w.remove(f.Attachment, p), errInjected)
	assert.Equal(t, []string{"f deregister 1"}, w.script())
}

func TestAPoolThatIsAddedDuringItsRemovalStaysRegistered(t *testing.T) {
	w := newWorld(t)
	p := w.pool("p")
	c := w.attachVia(w.hooks.WithPools(p), "f")
	b := w.fill(p)[0]
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	w.inject(func(call string) error {
		switch call {
		case "f deregister 1":
			assert.ErrorIs(t, c.AddPool(ended, p), context.Canceled, "it adds the pool, and then waits for the lock")
		case "f register 1":
			w.allowAgain(b)
		}
		return nil
	})
	require.NoError(t, w.remove(c.Attachment, p))
	assert.True(t, c.Covers(b))
	assert.Equal(t, map[string]int{"p": 1}, c.pools())
}

func TestRemovePoolDeregistersSpansToo(t *testing.T) {
	w := newWorld(t)
	p := w.alloc.DefaultPool()
	c := w.attachCard(w.hooks.WithPools(p))
	b := pagetest.Spanning(t, w.alloc, p, nil)
	g, err := c.Lock(t.Context())
	require.NoError(t, err)
	defer g.Unlock()
	span, done, err := g.Use(b)
	require.NoError(t, err)
	require.Greater(t, len(c.segmentsOf(span)), 1)
	assert.ErrorIs(t, g.RemovePool(p), alloc.ErrBusy)
	done()
	require.NoError(t, g.RemovePool(p))
	assert.Empty(t, c.held)
}

func TestAPoolWithASourceMayJoinATargetInLockstep(t *testing.T) {
	w := newWorld(t)
	p := w.pool("own", alloc.PoolSource(w.dev))
	f := w.attachVia(friend.Of(w.hooks).InLockstep(false), "f")
	require.NoError(t, f.AddPool(t.Context(), p))
	w.script()
	w.free(w.fill(p)...)
	require.NoError(t, p.Close())
	assert.Equal(t, []string{"map", "f register 1", "f deregister 1", "unmap"}, slices.DeleteFunc(w.script(), func(call string) bool { return call == "available" }))
}

func TestHooksOfANilAllocatorRefuseATarget(t *testing.T) {
	_, err := hooks.New(nil).Attach("f", target{new(fake)})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

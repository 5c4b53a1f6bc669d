package hooks_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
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

func TestHooksOfANilAllocatorRefuseATarget(t *testing.T) {
	_, err := hooks.New(nil).Attach("f", target{new(fake)})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

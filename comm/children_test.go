package comm_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

// children has each rank make one, side by side.
func (w world) children(parents comm.Ranks, makeChild func(context.Context, *comm.Comm) (*comm.Comm, error)) comm.Ranks {
	w.t.Helper()
	made := make(comm.Ranks, len(w.Devices))
	w.t.Cleanup(func() { assert.NoError(w.t, made.Abort(context.Background())) })
	require.NoError(w.t, parents.Each(w.t.Context(), func(ctx context.Context, c *comm.Comm) (err error) {
		made[memberOf(c)], err = makeChild(ctx, c)
		return err
	}))
	var g comm.Ranks
	for _, c := range made {
		if c != nil {
			g = append(g, c)
		}
	}
	return g
}

func regroup(ctx context.Context, c *comm.Comm) (*comm.Comm, error) { return c.Regroup(ctx) }

func TestRegroupGoesOnWithoutALateRank(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 4)
		g := w.group(0, 1, 2, 3)
		work, err := g[1].Batch(t.Context(), nil, reduction(w.block(1, 8)))
		require.NoError(t, err)
		require.ErrorIs(t, outcome(work), comm.ErrTimeout)

		next := w.children(g[1:], func(ctx context.Context, c *comm.Comm) (*comm.Comm, error) {
			time.Sleep(time.Duration(c.Rank()-1) * timeout * 3 / 4) // the last learns of it by its own timeout
			return c.Regroup(ctx)
		})
		assert.Equal(t, []int{1, 2, 3}, next[0].Members())
		assert.Equal(t, timeout, next[0].Timeout())
		assert.Empty(t, g[1].Segments())
		for range 2 {
			assert.ErrorContains(t, second(g[0].Regroup(t.Context())), "too late")
		}
		w.sums(next)

		last := w.children(comm.Ranks{next[0], next[2]}, regroup)
		assert.Equal(t, []int{1, 3}, last[0].Members())
		assert.ErrorIs(t, next[1].Err(), comm.ErrAborted)
		w.sums(last)
	})
}

func TestAFailedGroupCanShrinkOnlyWithALink(t *testing.T) {
	w := newWorld(t, 3)
	linked, bare := w.groupWith([]int{0, 1, 2}), w.groupWith([]int{0, 1, 2}, comm.WithLink(nil))
	for _, g := range []comm.Ranks{linked, bare} {
		g[0].Fail(errEngine)
		<-g[1].Done()
		assert.ErrorIs(t, second(g[1].Split(t.Context(), 0, 0)), comm.ErrAborted)
	}
	next := w.children(linked[1:], func(ctx context.Context, c *comm.Comm) (*comm.Comm, error) { return c.Shrink(ctx, []int{0}) })
	assert.Equal(t, []int{1, 2}, next[0].Members())
	w.sums(next)
	assert.ErrorIs(t, second(bare[1].Shrink(t.Context(), []int{0})), comm.ErrAborted)
	assert.ErrorIs(t, second(bare[1].Regroup(t.Context())), alloc.ErrInvalid)
	for _, exclude := range []int{-1, 1, 3} {
		assert.ErrorIs(t, second(linked[1].Shrink(t.Context(), []int{exclude})), alloc.ErrInvalid)
	}
}

func TestASplitThatOneRankGivesUpFailsTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newWorld(t, 3).group(0, 1, 2)
		other := make(chan error)
		go func() { other <- second(g[1].Split(t.Context(), 0, 0)) }()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorContains(t, second(g[0].Split(ctx, 0, 0)), "waiting for ranks [2]")
		assert.ErrorContains(t, <-other, "waiting for ranks [2]")
		<-g[2].Done()
	})
}

func TestChildrenInheritAddedPools(t *testing.T) {
	w := newWorld(t, 2)
	g := w.groupWith([]int{0, 1})
	for rank, m := range w.Devices {
		for _, name := range []string{"added", "closed", "removed", "other"} {
			p, err := m.NewPool(name, alloc.ByInvitation())
			require.NoError(t, err)
			b, err := p.Alloc(8, nil)
			if err == nil && name != "other" {
				err = g[rank].AddPool(t.Context(), p)
			}
			if err == nil && name == "closed" {
				err = errors.Join(m.Free(b), p.Close())
			}
			if err == nil && name == "removed" {
				err = g[rank].RemovePool(t.Context(), p)
			}
			require.NoError(t, err)
		}
	}
	children := w.children(g, func(ctx context.Context, c *comm.Comm) (*comm.Comm, error) { return c.Split(ctx, 0, 0) })
	for _, c := range w.children(children, regroup) {
		require.Len(t, c.Segments(), 1)
		assert.Equal(t, "added", c.Segments()[0].Pool)
	}
}

func TestRegroupWaitsOnlyAsLongAsItsPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, start := newWorld(t, 2).groupWith([]int{0, 1}, comm.WithPatience(3*time.Second)), time.Now()
		alone, err := g[1].Regroup(t.Context(), comm.AllowMinority())
		require.NoError(t, err)
		assert.Equal(t, []int{1}, alone.Members())
		assert.Equal(t, 3*time.Second, time.Since(start)) // by the fake clock
	})
}

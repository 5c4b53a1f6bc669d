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
	"github.com/segalloc/segalloc/comm/internal/inprocess"
)

func TestAnImpatientRankEvictsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 4)
		g := w.group(0, 1, 2, 3)
		assert.ErrorIs(t, second(g[0].Regroup(t.Context())), comm.ErrNoMajority)
		next := w.children(g[1:], regroup)
		assert.Equal(t, []int{1, 2, 3}, next[0].Members())
		w.sums(next)
		assert.ErrorContains(t, second(g[0].Regroup(t.Context())), "too late")
		assert.ErrorContains(t, second(g[0].Regroup(t.Context(), comm.AllowMinority())), "too late")
		assert.ErrorIs(t, second(g[1].Regroup(t.Context())), alloc.ErrInvalid, "a second successor")
	})
}

func TestHalfOfTheRanksMayTryAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 4)
		g := w.group(0, 1, 2, 3)
		require.NoError(t, g[:2].Each(t.Context(), func(ctx context.Context, c *comm.Comm) error {
			assert.ErrorIs(t, second(c.Regroup(ctx)), comm.ErrNoMajority)
			return nil
		}))
		assert.Equal(t, []int{0, 1, 2, 3}, w.children(g, regroup)[0].Members())
	})
}

// faltering is a link whose first meeting without patience fails.
type faltering struct {
	comm.Link
	failed bool
}

var errFaltered = errors.New("faltered")

func (l *faltering) Meet(ctx context.Context, key string, members []int, patience time.Duration, data []byte) (map[int][]byte, error) {
	if !l.failed {
		l.failed = true
		return nil, errFaltered
	}
	return l.Link.Meet(ctx, key, members, patience, data)
}

// Two ranks are a majority of the three that met, but not of the first four.
func TestRanksThatFailToMakeTheirGroupRegroupAmongThemselves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, links := newWorld(t, 4), inprocess.Links(4)
		g := w.children(w.group(0, 1, 2, 3), func(ctx context.Context, c *comm.Comm) (*comm.Comm, error) {
			return c.Split(ctx, 0, 0, comm.WithLink(&faltering{Link: links[c.Rank()]}))
		})
		require.NoError(t, g[1:].Each(t.Context(), func(ctx context.Context, c *comm.Comm) error {
			assert.ErrorIs(t, second(c.Regroup(ctx)), errFaltered)
			return nil
		}))
		next := w.children(g[2:], regroup)
		assert.Equal(t, []int{2, 3}, next[0].Members())
		w.sums(next)
	})
}

package comm_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
)

// workInAddedPool begins a collective on the one segment that the group has registered.
func (a actor) workInAddedPool() *alloc.Pool {
	t := a.stage.t
	p, err := a.stage.NewPool("added", alloc.ByInvitation())
	require.NoError(t, err)
	require.NoError(t, a.AddPool(t.Context(), p))
	b, err := p.Alloc(8, nil)
	require.NoError(t, err)
	_, err = a.Batch(t.Context(), nil, reduction(b))
	require.NoError(t, err)
	return p
}

func TestRemovePoolDeregistersNothingUnderUnfinishedWork(t *testing.T) {
	a := newStage(t).group()
	p := a.workInAddedPool()
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, a.RemovePool(brief, p), context.DeadlineExceeded)
	assert.Len(t, a.Segments(), 1)

	a.fakeEngine.finish()
	assert.ErrorIs(t, a.RemovePool(t.Context(), nil), alloc.ErrInvalid)
	require.NoError(t, a.RemovePool(t.Context(), p))
	assert.Empty(t, a.Segments())
	assert.NoError(t, a.Err())
}

func TestAnAbortEndsTheWaitOfRemovePool(t *testing.T) {
	a := newStage(t).group()
	p := a.workInAddedPool()
	removed := make(chan error)
	go func() { removed <- a.RemovePool(t.Context(), p) }()
	require.NoError(t, a.Abort(t.Context()))
	err := <-removed
	require.ErrorIs(t, err, comm.ErrAborted)
	assert.Equal(t, 1, strings.Count(err.Error(), a.Name()+":"), err)
}

package comm_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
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

func TestRemovePoolRefusesWhileAGraphNeedsTheRegistration(t *testing.T) {
	s := newStage(t)
	a, stream := s.group(), s.stream()
	p, err := s.NewPool("added", alloc.ByInvitation())
	require.NoError(t, err)
	require.NoError(t, a.AddPool(t.Context(), p))
	b, err := p.Alloc(8, stream)
	require.NoError(t, err)
	g, err := s.Capture(stream, nil, func(*alloc.Graph) error { return second(a.Batch(t.Context(), stream, reduction(b))) })
	require.NoError(t, err)

	assert.ErrorIs(t, a.RemovePool(t.Context(), p), alloc.ErrBusy)
	assert.Len(t, a.Segments(), 1)
	require.NoError(t, g.Close())
	require.NoError(t, a.RemovePool(t.Context(), p))
	assert.Empty(t, a.Segments())
}

func TestEmptyCacheNamesAGroupWhoseLaunchIsBlocked(t *testing.T) {
	m, err := segalloc.Open(segalloc.Sim, 0, alloc.WithTimeout(50*time.Millisecond))
	require.NoError(t, err)
	s, engine := stage{m, t}, newFakeEngine(0, 2)
	c, err := comm.Attach(t.Context(), m.Hooks, "blocked rank", engine)
	require.NoError(t, err)
	b := s.block(8)
	require.NoError(t, m.Free(s.block(32<<20)))
	blocked, launched := make(chan struct{}), make(chan error)
	engine.once("launch", func() error { close(blocked); return engine.hang() })
	go func() { launched <- second(c.Batch(t.Context(), nil, reduction(b))) }()
	<-blocked

	err = m.EmptyCache()
	assert.ErrorIs(t, err, alloc.ErrBusy)
	assert.ErrorContains(t, err, "blocked rank")
	c.Fail(errEngine)
	assert.ErrorIs(t, <-launched, errEngine)
	<-c.Done()
}

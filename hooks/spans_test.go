package hooks_test

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/friend"
	"github.com/segalloc/segalloc/internal/pagetest"
	"github.com/segalloc/segalloc/internal/poll"
)

// spanCard is a target that takes spans. It fails the test if a segment goes before a span that includes it.
type spanCard struct {
	*hooks.Attachment
	t *testing.T

	mu      sync.Mutex
	held    map[hooks.Handle][]alloc.Segment
	last    hooks.Handle
	spanErr error
}

func (w *world) attachCard(h *hooks.Hooks) *spanCard {
	c := &spanCard{t: w.t, held: map[hooks.Handle][]alloc.Segment{}}
	var err error
	c.Attachment, err = h.Attach("card", c)
	require.NoError(w.t, err)
	return c
}

func (*spanCard) TakesSpans() bool { return true }

func (c *spanCard) Register(seg alloc.Segment) (hooks.Handle, error) { return c.add(seg), nil }

func (c *spanCard) RegisterSpan(segments []alloc.Segment) (hooks.Handle, error) {
	if c.spanErr != nil {
		return 0, c.spanErr
	}
	return c.add(segments...), nil
}

func (c *spanCard) add(segments ...alloc.Segment) hooks.Handle {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last++
	c.held[c.last] = segments
	return c.last
}

func (c *spanCard) Deregister(h hooks.Handle) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	gone := c.held[h]
	delete(c.held, h)
	for _, segments := range c.held {
		assert.False(c.t, len(gone) == 1 && slices.Contains(segments, gone[0]), "%v goes before its span", gone)
	}
	return nil
}

func (c *spanCard) segmentsOf(h hooks.Handle) []alloc.Segment {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.held[h]
}

func (c *spanCard) try(b alloc.Block, w hooks.Work) (hooks.Handle, error) {
	g, err := c.Lock(c.t.Context())
	require.NoError(c.t, err)
	defer g.Unlock()
	return friend.Of(c.Attachment).Use(g, b, w)
}

func (c *spanCard) use(b alloc.Block, w hooks.Work) hooks.Handle {
	h, err := c.try(b, w)
	require.NoError(c.t, err)
	return h
}

type transfer struct{ ended atomic.Bool }

func (x *transfer) Ended() bool { return x.ended.Load() }

type finished struct{}

func (finished) Ended() bool { return true }

// narrow leaves a span over all of a large block, and returns a small block at its start, which is all that is still in use.
func (w *world) narrow(c *spanCard) (small alloc.Block, span hooks.Handle) {
	wide := w.spanning()
	span = c.use(wide, finished{})
	require.NoError(w.t, w.alloc.Free(wide))
	small = w.block(20 * MiB)
	require.Equal(w.t, wide.Ptr(), small.Ptr())
	return small, span
}

func TestASpanIsMadeWhenItIsFirstNeededAndReplacesThoseInsideIt(t *testing.T) {
	w := newWorld(t)
	c := w.attachCard(w.hooks)
	b := w.spanning() // The pool goes on paging.
	pages, err := w.alloc.SegmentsOf(b)
	require.NoError(t, err)
	assert.Subset(t, c.Segments(), pages)
	assert.Len(t, c.held, len(c.Segments()), "there is no span yet")

	part := pagetest.Across(t, w.alloc, b, 64)
	pair := c.use(part, finished{})
	assert.Len(t, c.segmentsOf(pair), 2)
	assert.Equal(t, pair, c.use(part, finished{}))

	all := c.use(b, finished{})
	assert.Equal(t, pages, c.segmentsOf(all))
	assert.Empty(t, c.segmentsOf(pair))
	assert.Equal(t, all, c.use(part, finished{}))
	require.NoError(t, c.Close(t.Context()))
	assert.Empty(t, c.held)
}

func TestIdlePagesUnderUnfinishedWorkStayInTheCache(t *testing.T) {
	w := newWorld(t, shortWaits)
	c, work := w.attachCard(w.hooks), new(transfer)
	small, span := w.narrow(c)
	require.Equal(t, span, c.use(small, work))
	assert.ErrorContains(t, w.alloc.EmptyCache(), `"card"`)
	assert.NotEmpty(t, c.segmentsOf(span))
	w.script()
	require.NoError(t, w.alloc.Free(w.block(30*MiB)))
	assert.Empty(t, w.script(), "the pages serve a request")

	work.ended.Store(true)
	require.NoError(t, poll.For(10*time.Second, func() (bool, error) { return w.alloc.EmptyCache() == nil, nil }))
	assert.Empty(t, c.segmentsOf(span))
	pages, err := w.alloc.SegmentsOf(small)
	require.NoError(t, err)
	assert.Equal(t, pages, c.segmentsOf(c.use(small, finished{})))
}

// Each transfer ends only a while after the next has begun, unless the next is held back.
func TestASpanThatIsNeverIdleStillLetsGoOfItsPages(t *testing.T) {
	w := newWorld(t)
	c, last := w.attachCard(w.hooks), new(transfer)
	small, span := w.narrow(c)
	c.use(small, last)
	emptied := make(chan error, 1)
	go func() { emptied <- w.alloc.EmptyCache() }()
	for len(emptied) == 0 {
		previous := last
		time.AfterFunc(50*time.Millisecond, func() { previous.ended.Store(true) })
		last = new(transfer)
		c.use(small, last)
		time.Sleep(time.Millisecond)
	}
	last.ended.Store(true)
	assert.NoError(t, <-emptied)
	assert.Empty(t, c.segmentsOf(span))
}

func TestCloseWaitsForTheWorkOnASpanAndAbortDoesNot(t *testing.T) {
	w := newWorld(t, shortWaits)
	c := w.attachCard(w.hooks)
	span := c.use(w.spanning(), new(transfer))
	assert.Error(t, c.Close(t.Context()))
	assert.NotEmpty(t, c.segmentsOf(span))
	_ = c.Abort(t.Context()) // The short timeout may end first.
	<-c.Done()
	assert.Empty(t, c.held)
}

func TestASpanThatCannotBeRegisteredFailsTheTarget(t *testing.T) {
	w := newWorld(t)
	c := w.attachCard(w.hooks)
	c.spanErr = errInjected
	_, err := c.try(w.spanning(), finished{})
	assert.ErrorContains(t, err, "cannot register a span of ")
	assert.ErrorIs(t, c.Close(t.Context()), errInjected)
}

func TestUseRegistersOnlyWhatABlockOfAnotherPoolNeeds(t *testing.T) {
	w := newWorld(t)
	c, p := w.attachCard(w.hooks.WithPools()), w.alloc.DefaultPool()
	b, _ := w.block(20*MiB), w.block(20*MiB)
	seg, err := w.alloc.SegmentOf(b)
	require.NoError(t, err)
	for range 2 {
		assert.Equal(t, []alloc.Segment{seg}, c.segmentsOf(c.use(b, finished{})))
		assert.Equal(t, []alloc.Segment{seg}, c.Segments())
		require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.DiscardContents), p.Resume(t.Context())))
		assert.Empty(t, c.Segments())
	}
	c.use(b, finished{})
	require.NoError(t, c.AddPool(t.Context(), p))
	assert.Len(t, c.held, 2, "no segment is registered twice")

	_, err = c.try(w.fill(w.alloc.HostPool())[0], finished{})
	assert.ErrorIs(t, err, alloc.ErrInvalid)
}

// Run with -race: nothing else orders the revoke of a target that has none against the end of its teardown.
func TestAbortOfATargetThatHoldsNothing(t *testing.T) {
	w := newWorld(t)
	for range 200 {
		require.NoError(t, w.attachCard(w.hooks).Abort(t.Context()))
	}
}

package hooks_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

// plainCard is a target as a new user would write it. It has no lock of its own.
type plainCard struct {
	regions    map[hooks.Handle]alloc.Segment
	registered func() error // Unless it is nil, Register returns its result.
}

func (c *plainCard) Register(s alloc.Segment) (hooks.Handle, error) {
	c.regions[hooks.Handle(s.ID)] = s
	if c.registered != nil {
		return hooks.Handle(s.ID), c.registered()
	}
	return hooks.Handle(s.ID), nil
}

func (c *plainCard) Deregister(h hooks.Handle) error {
	delete(c.regions, h)
	return nil
}

func (w *world) attachPlain(registered func() error) (*plainCard, *hooks.Attachment) {
	card := &plainCard{map[hooks.Handle]alloc.Segment{}, registered}
	at, err := w.hooks.Attach("card", card)
	require.NoError(w.t, err)
	return card, at
}

func startNothing(hooks.Handle) error { return nil }

func TestUseWaitsForARegistrationThatTheAllocationHasNot(t *testing.T) {
	w := newWorld(t)
	w.hooks.SetGrace(0)
	gate := make(chan struct{})
	card, at := w.attachPlain(func() error { <-gate; return nil })
	b := w.block(20 * MiB)
	go close(gate)
	var region alloc.Segment
	done, err := at.Use(t.Context(), b, nil, func(h hooks.Handle) error { region = card.regions[h]; return nil })
	require.NoError(t, err)
	done()
	assert.Equal(t, b.Ptr(), region.Addr)
}

func TestABlockInUseIsNeitherReusedNorDeregistered(t *testing.T) {
	w := newWorld(t, shortWaits)
	card, at := w.attachPlain(nil)
	b := w.block(20 * MiB)
	done, err := at.Use(t.Context(), b, nil, startNothing)
	require.NoError(t, err)
	require.NoError(t, w.alloc.Free(b))
	assert.NotEqual(t, b.Ptr(), w.block(20*MiB).Ptr())
	assert.ErrorContains(t, w.alloc.EmptyCache(), "card")
	assert.ErrorContains(t, at.Close(t.Context()), "with 2 segments registered")
	done()
	done()
	<-at.Done()
	assert.Empty(t, card.regions)
	assert.Equal(t, b.Ptr(), w.block(20*MiB).Ptr())
}

func TestUseThatFailsHoldsNothing(t *testing.T) {
	w := newWorld(t)
	_, at := w.attachPlain(nil)
	b := w.block(20 * MiB)
	_, err := at.Use(t.Context(), b, nil, func(hooks.Handle) error { return errInjected })
	assert.ErrorIs(t, err, errInjected)
	assert.Panics(t, func() { _, _ = at.Use(t.Context(), b, nil, func(hooks.Handle) error { panic("a bug") }) })
	require.NoError(t, w.alloc.Free(b))
	assert.Equal(t, b.Ptr(), w.block(20*MiB).Ptr())

	done, err := at.Use(t.Context(), b, nil, startNothing)
	assert.ErrorIs(t, err, alloc.ErrFreed)
	done()
	assert.NoError(t, at.Close(t.Context()))
}

func TestUseReportsAFailedRegistration(t *testing.T) {
	w := newWorld(t)
	_, at := w.attachPlain(func() error { return errInjected })
	_, err := at.Use(t.Context(), w.block(MiB), nil, startNothing)
	assert.ErrorIs(t, err, errInjected)
}

func TestUseStartsNothingBeforeTheStreamHasFinished(t *testing.T) {
	w := newWorld(t, shortWaits)
	_, at := w.attachPlain(nil)
	b := w.block(MiB)
	release := w.alloc.DefaultStream().Raw().(*sim.Stream).Hold()
	defer release()
	_, err := at.Use(t.Context(), b, nil, func(hooks.Handle) error { return errors.New("started") })
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestAnAbortedTargetsBlocksAreNotReused(t *testing.T) {
	w := newWorld(t)
	_, at := w.attachPlain(nil)
	b := w.block(20 * MiB)
	_, err := at.Use(t.Context(), b, nil, startNothing)
	require.NoError(t, errors.Join(err, at.Abort(t.Context()), w.alloc.Free(b)))
	assert.NotEqual(t, b.Ptr(), w.block(20*MiB).Ptr())
}

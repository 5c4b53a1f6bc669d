package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
)

type idleTarget struct{}

func (idleTarget) Register(alloc.Segment) (hooks.Handle, error) { return 0, nil }
func (idleTarget) Deregister(hooks.Handle) error                { return nil }

// The last resort counts on a page that a neighbour has in use, and a whole segment cannot.
func TestARequestThatLosesItsPagesGetsASegmentThatHoldsIt(t *testing.T) {
	var r *rig
	var h *hooks.Hooks
	r = newRig(t, alloc.WithOOMHandler(func(*alloc.OOMError) bool {
		r.dev.Intercept(nil)
		_, err := h.Attach("card", idleTarget{})
		return assert.NoError(t, err)
	}))
	h = hooks.New(r.Allocator)
	r.free(r.alloc(20 * MiB))
	neighbour := r.alloc(43 * MiB)
	_, err := r.SegmentOf(neighbour)
	require.ErrorIs(t, err, alloc.ErrSpans)

	r.dev.Intercept(func(c sim.Call) error {
		if c.Op == sim.OpMap {
			return device.ErrOutOfMemory
		}
		return nil
	})
	b, err := r.Alloc(5*MiB, nil)
	require.NoError(t, err)
	assert.True(t, r.dev.Mapped(b.Ptr(), b.Size()))
	assert.NoError(t, h.Close(t.Context()))
	r.free(b, neighbour)
}

package alloc_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/sim"
)

func TestCloseGivesBackAHostCopyThatAPoolCouldNot(t *testing.T) {
	r := newRig(t)
	p := r.gpPool("p")
	b := r.gpAlloc(p, MiB, nil)
	require.NoError(t, errors.Join(p.Pause(t.Context(), alloc.KeepContents), r.Free(b)))
	r.gpFail(sim.OpUnmapHost)
	assert.ErrorIs(t, p.Close(), errInjected)
}

func TestASegmentIdleFromBeforeACaptureCanSaveARequestInIt(t *testing.T) {
	r := newRig(t, torch, alloc.WithLimit(2*gpWhole))
	s, other := r.stream(), r.stream()
	before, during := r.allocOn(gpWhole, s), r.allocOn(gpWhole, s)
	release := r.hold(s)
	r.free(before)
	g := r.gpCapture(s, nil, func(*alloc.Graph) { r.free(during) })
	r.gpCapture(s, nil, func(*alloc.Graph) {
		require.NoError(t, g.Close())
		r.onCall(sim.OpQuery, 2000, func() error { release(); return nil })
		r.allocOn(gpWhole, other)
	})
}

package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
)

func TestAMissCompletesTheOneOfManyPendingFreesThatHasEnded(t *testing.T) {
	for name, use := range map[string]func(*rig, alloc.Block) (end func()){
		"stream": func(r *rig, b alloc.Block) func() {
			s := r.stream()
			require.NoError(r.t, r.RecordStream(b, s))
			return r.hold(s)
		},
		"hold": func(r *rig, b alloc.Block) func() {
			var p *alloc.Hold
			done := false
			p = alloc.NewHold("work", func() {
				if done {
					p.Release()
				}
			})
			require.NoError(r.t, r.Hold(b, p))
			return func() { done = true }
		},
		"graph": func(r *rig, b alloc.Block) func() {
			s := r.stream()
			g := r.mustCapture(s, nil, func(*alloc.Graph) { require.NoError(r.t, r.RecordStream(b, s)) })
			return func() { require.NoError(r.t, g.Close()) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, alloc.WithPatience(0))
			stuck := r.stream()
			r.hold(stuck)
			pend := func() {
				b := r.alloc(ownSegment)
				require.NoError(t, r.RecordStream(b, stuck))
				r.free(b)
			}
			for range 40 {
				pend()
			}
			b := r.alloc(ownSegment)
			end := use(r, b)
			r.free(b)
			pend()
			assert.NotEqual(t, b.Ptr(), r.alloc(ownSegment).Ptr())
			end()
			assert.Equal(t, b.Ptr(), r.alloc(ownSegment).Ptr())
			assert.EqualValues(t, 43, r.Stats().DeviceAllocs)
		})
	}
}

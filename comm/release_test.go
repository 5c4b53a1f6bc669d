package comm_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/comm/local"
	"github.com/segalloc/segalloc/device/sim"
	"github.com/segalloc/segalloc/hooks"
	"github.com/segalloc/segalloc/internal/poll"
)

func TestScratchMemoryGoesBackAfterAFailedDriverCall(t *testing.T) {
	for _, op := range []sim.Op{sim.OpCloseStream, sim.OpUnmap} {
		m, err := segalloc.Open(segalloc.Sim, 0)
		require.NoError(t, err)
		dev := m.Device().(*sim.Device)
		g, err := local.New(t.Context(), []*hooks.Hooks{m.Hooks})
		require.NoError(t, err)
		require.NoError(t, g[0].Barrier(t.Context(), nil))
		require.Equal(t, 1, dev.Usage().Mappings)

		var failed atomic.Bool
		dev.Intercept(func(c sim.Call) error {
			if c.Op == op && !failed.Swap(true) {
				return assert.AnError
			}
			return nil
		})
		require.NoError(t, g.Close(t.Context()))
		assert.NoError(t, poll.For(2*time.Second, func() (bool, error) { return dev.Usage().Mappings+dev.Usage().Streams == 0, nil }), op)
		assert.True(t, failed.Load())
		assert.NoError(t, m.Close())
	}
}

package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/device"
)

func TestBindRestoresOnlyAThreadThatHadAContext(t *testing.T) {
	const ours, other, global = contextID(5), contextID(6), captureMode(0)
	for _, c := range []struct {
		had    contextID
		pushed int // and not popped
		mode   captureMode
	}{{0, 1, captureRelaxed}, {ours, 0, global}, {other, 0, global}} {
		f := newFake(t)
		dev, err := f.open(Config{})
		require.NoError(t, err)
		f.getContext = func(out *contextID) result { *out = c.had; return success }
		require.ErrorIs(t, dev.Bind(func(device.Orderer) error {
			assert.Equal(t, c.had != ours, f.held["current"] == 1)
			assert.Equal(t, captureRelaxed, f.mode)
			return assert.AnError
		}), assert.AnError)
		assert.Equal(t, c.pushed, f.held["current"])
		assert.Equal(t, c.mode, f.mode)
		require.NoError(t, dev.Close())
		assert.ErrorIs(t, dev.Bind(nil), device.ErrClosed)
	}
}

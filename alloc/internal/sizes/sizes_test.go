package sizes

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

func TestSizesAreAlignedAndSortedIntoPools(t *testing.T) {
	for _, c := range []struct {
		size, aligned device.Size
		pool          Pool
	}{
		{1, 512, Small},
		{512, 512, Small},
		{513, 1024, Small},
		{device.MiB, device.MiB, Small},
		{device.MiB + 1, device.MiB + 512, Large},
		{MaxRequest - 1, MaxRequest, Large},
	} {
		assert.Equal(t, c.aligned, Align(c.size))
		assert.Equal(t, c.pool, PoolOf(c.aligned), c.size)
	}
}

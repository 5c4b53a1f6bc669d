package alloc

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/device"
)

func TestASiteLearnsOfARiseThatIsOver(t *testing.T) {
	for _, rise := range []device.Size{device.MiB, 10 * device.MiB} {
		f := forecast{lessons: new(lessons)}
		outer, inner := &node{size: 2 * device.MiB}, &node{size: rise}
		for _, n := range []*node{outer, inner} {
			f.allocated(n)
			f.tick(1)
		}
		for _, n := range []*node{inner, outer} {
			f.tick(0)
			f.freed(n)
		}
		assert.Equal(t, rise, f.known(outer.site).rise.size())
	}
}

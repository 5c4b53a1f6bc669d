package alloc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device/sim"
)

// withAnAlias leaves an idle page that has a second mapping, because a block has moved.
func (r *rig) withAnAlias() {
	moved, err := r.Resize(r.alloc(32*MiB), 64*MiB)
	require.NoError(r.t, err)
	r.free(moved)
}

func TestAnAliasWhoseUnmapHasFailedIsTriedAgainBeforeItsPage(t *testing.T) {
	for name, again := range map[string]func(*alloc.Allocator) error{"EmptyCache": (*alloc.Allocator).EmptyCache, "Close": (*alloc.Allocator).Close} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.withAnAlias()
			r.dev.Intercept(func(c sim.Call) error {
				if c.Op == sim.OpUnmap {
					return errInjected
				}
				return nil
			})
			require.ErrorIs(t, r.EmptyCache(), errInjected)
			r.dev.Intercept(nil)
			assert.NoError(t, again(r.Allocator))
			assert.Zero(t, r.dev.Usage().Bytes)
		})
	}
}

package hooks_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/segalloc/segalloc/hooks"
)

func TestAPanicInATargetFailsOnlyThatTarget(t *testing.T) {
	w := newWorld(t)
	broken, sound := w.attach("broken"), w.attach("sound")
	w.inject(func(call string) error {
		if strings.HasPrefix(call, "broken register") {
			panic("a bug in the target")
		}
		return nil
	})
	b := w.block(20 * MiB)
	assert.ErrorContains(t, broken.Sync(patient(t)), "a bug in the target")
	require.NoError(t, sound.operate(patient(t), b))
}

func TestAPanicInAnObserverFailsItsTarget(t *testing.T) {
	w := newWorld(t)
	target := w.attach("a")
	cancel := w.hooks.Observe(func(hooks.Event) { panic("a bug in the observer") })
	b := w.block(20 * MiB)
	assert.ErrorContains(t, target.Sync(patient(t)), "a bug in the observer")
	cancel()

	w.free(b)
	require.NoError(t, w.alloc.EmptyCache())
	assert.Zero(t, w.alloc.Stats().ReservedBytes.All.Current)
}

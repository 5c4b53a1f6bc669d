package hooks_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/hooks"
)

func TestEachObserverIsToldUntilItCancels(t *testing.T) {
	w := newWorld(t)
	a := w.attach("a")
	var first, second int
	cancel := w.hooks.Observe(func(hooks.Event) { first++ })
	w.hooks.Observe(func(hooks.Event) { second++ })
	w.hooks.Observe(nil)()
	assert.NoError(t, a.operate(t.Context(), w.block(20*MiB)))
	cancel()
	cancel()
	assert.NoError(t, a.operate(t.Context(), w.block(30*MiB)))
	assert.Equal(t, []int{1, 2}, []int{first, second})
}

package reentry

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// kindsInside returns the kinds of callback that the caller is in.
func kindsInside(d *Detector) (kinds []Callback) {
	for kind := range callbacks {
		if d.Inside(kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds
}

// The test's goroutine is inside every kind of callback, so the counts alone cannot give the answer.
func TestAGoroutineIsInsideOnlyItsOwnCallbacks(t *testing.T) {
	var d Detector
	other := func() {
		assert.Empty(t, kindsInside(&d))
		for kind := range callbacks {
			d.Run(kind, func() { assert.Equal(t, []Callback{kind}, kindsInside(&d)) })
		}
	}
	d.Run(OutOfMemory, func() {
		d.Run(Subscriber, func() {
			d.Run(SegmentEvent, func() {
				assert.Equal(t, []Callback{Subscriber, SegmentEvent, OutOfMemory}, kindsInside(&d))
				assert.Empty(t, kindsInside(new(Detector)))
				var group sync.WaitGroup
				group.Go(other)
				group.Wait()
			})
		})
	})
}

func TestACallbackIsFoundAtAnyDepthOfTheStack(t *testing.T) {
	var d Detector
	var descend func(depth int)
	descend = func(depth int) {
		require.True(t, d.Inside(Subscriber), depth)
		if depth < 200 {
			descend(depth + 1)
		}
	}
	d.Run(Subscriber, func() { descend(0) })
}

func TestACallbackThatPanicsIsNoLongerCounted(t *testing.T) {
	var d Detector
	assert.Panics(t, func() { d.Run(Subscriber, func() { panic("a bug of the program's") }) })
	assert.Zero(t, d.running[Subscriber].Load())
}

func TestRunMakesNoGarbage(t *testing.T) {
	var d Detector
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		calls := 0
		d.Run(Subscriber, func() { calls++ })
	}))
}

package lease

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// moodyWatcher is ready only at one of the times that it is asked.
type moodyWatcher struct {
	Watcher
	asked, readyAt int
}

func (w *moodyWatcher) Ready(context.Context) bool {
	w.asked++
	return w.asked == w.readyAt
}

func TestWatchersNeedNotBeReadyAtTheSameTime(t *testing.T) {
	first, second := &Holder{Watcher: &moodyWatcher{readyAt: 1}}, &Holder{Watcher: &moodyWatcher{readyAt: 2}}
	watchers, r := []*Holder{first, second, second}, Readiness{}
	assert.Equal(t, []*Holder{second}, r.Slow(t.Context(), watchers, time.Second))
	assert.Empty(t, r.Slow(t.Context(), watchers, time.Second))
}

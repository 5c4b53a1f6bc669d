package analysis

import (
	"testing"
	"time"
)

// SetReplayTimeout changes how long the replays may take, until the test ends.
func SetReplayTimeout(t *testing.T, d time.Duration) {
	old := replayTimeout
	replayTimeout = d
	t.Cleanup(func() { replayTimeout = old })
}

package analysis

import (
	"testing"
	"time"
)

// SetPatience changes how long the replays may take, until the test ends.
func SetPatience(t *testing.T, d time.Duration) {
	old := patience
	patience = d
	t.Cleanup(func() { patience = old })
}

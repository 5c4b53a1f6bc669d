package cudevice

import (
	"testing"
	"time"
)

// SetReclaimTimeout shortens Map's wait for one test.
func SetReclaimTimeout(t *testing.T, d time.Duration) {
	old := reclaimTimeout
	reclaimTimeout = d
	t.Cleanup(func() { reclaimTimeout = old })
}

package hooks

import "time"

// Work is what package comm passes to its form of Use.
type Work = work

// SetGrace changes how long an allocation waits for a registration.
func (h *Hooks) SetGrace(d time.Duration) { h.grace = d }

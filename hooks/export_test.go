package hooks

import "time"

// SetGrace changes how long an allocation waits for a registration.
func (h *Hooks) SetGrace(d time.Duration) { h.grace = d }

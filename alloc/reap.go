package alloc

import "math"

// reapFinished is reap for a caller that waits for nothing. It takes its own locks.
func (h *heap) reapFinished() { h.reap(math.MaxUint64, new(obstacles)) }

package lease

import (
	"context"
	"time"
)

// Readiness remembers, for one caller, which watchers have been ready to serve a recall. It is enough that each
// has been ready at some time, since several that are merely busy might never all be ready at once.
type Readiness map[*Holder]bool

// Slow asks those of the watchers that have not been ready yet, each for up to the given time, and returns the ones that still are not.
func (r Readiness) Slow(ctx context.Context, watchers []*Holder, each time.Duration) (slow []*Holder) {
	asked := map[*Holder]bool{}
	for _, h := range watchers {
		if r[h] || asked[h] {
			continue
		}
		asked[h] = true
		asking, cancel := context.WithTimeout(ctx, each)
		r[h] = h.Ready(asking)
		cancel()
		if !r[h] {
			slow = append(slow, h)
		}
	}
	return slow
}

package oom

import (
	"time"

	"github.com/segalloc/segalloc/device"
)

// MostRaces bounds the attempts that are made only because other goroutines keep taking and leaving memory. A
// request loses such a race now and then, but never hundreds in a row, and busy neighbours must not put off a real failure.
const MostRaces = 500

// Failure is the allocator's state when an attempt failed.
type Failure struct {
	Allocated, Limit device.Size
	Frees            int64 // This many blocks had ever been freed.
}

// Progress decides whether an out-of-memory handler is getting anywhere with one request.
type Progress struct {
	// Timeout bounds the time for which lost races alone keep the request going.
	Timeout time.Duration

	last            *Failure
	lowestAllocated device.Size
	lostRaces       int
	giveUpAt        time.Time
}

// AllowsCall reports whether to call the handler for a failure. A fall in the allocated bytes or a new
// limit is progress. If blocks were freed and the bytes have not fallen, then other goroutines have taken the
// room that the handler made. That is a lost race and no reason to give up, unless it goes on and on.
func (p *Progress) AllowsCall(f Failure, now time.Time) bool {
	last := p.last
	p.last = &f
	if last == nil || f.Allocated < p.lowestAllocated || f.Limit != last.Limit {
		p.lowestAllocated, p.lostRaces = f.Allocated, 0
		p.giveUpAt = now.Add(p.Timeout)
		return true
	}
	p.lostRaces++
	return f.Frees != last.Frees && p.lostRaces < MostRaces && now.Before(p.giveUpAt)
}

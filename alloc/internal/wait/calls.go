package wait

import (
	"slices"
	"sync"
)

// Calls tracks the calls that are under way, so that a wait can be for those that began before it.
// A wait for a moment with no call at all would never end while calls overlap. It is safe for concurrent use.
type Calls struct {
	mu      sync.Mutex
	next    Call
	running []Call // The oldest comes first.
}

// Call numbers the calls in the order in which they begin.
type Call uint64

// Begin records a new call. The caller passes the result to End.
func (c *Calls) Begin() Call {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.next
	c.next++
	c.running = append(c.running, call)
	return call
}

// End records that a call has returned.
func (c *Calls) End(call Call) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.running, call)
	c.running = slices.Delete(c.running, i, i+1)
}

// Next returns the number that the next call will get.
func (c *Calls) Next() Call {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.next
}

// AnyBefore reports whether a call that began before the given one is still under way.
func (c *Calls) AnyBefore(call Call) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.running) > 0 && c.running[0] < call
}

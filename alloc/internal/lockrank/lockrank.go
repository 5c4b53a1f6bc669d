// Package lockrank has mutexes that check the allocator's lock rules under the race detector,
// and that are plain mutexes in any other build.
//
// The rules are that a function which needs a lock is called with it, that locks are taken in
// the order of their ranks, and that none is held around a driver call, a wait or a callback.
// A broken rule panics. The last two rules are checked for the first uses of each lock, and then for a sample of its uses.
package lockrank

// Rank is a lock's place in the order. A goroutine takes a lock of a lower rank before one of a higher rank.
type Rank uint8

// The ranks.
const (
	Allocator Rank = iota
	Heap           // A goroutine may hold several, but only while it holds the allocator's lock. That is not checked.
)

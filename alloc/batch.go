package alloc

import (
	"iter"
	"slices"
	"sync"
)

// batch is how many segments are looked at in one hold of Allocator.mu. To hold it for thousands
// would stop every miss. To take it for each would put a walk at the back of the queue every
// time, and at the limit that queue is other misses on the same walk.
const batch = 128

// inBatches yields the items with mu held, and lets others in between batches.
// The loop's body may release mu if it takes it again.
func inBatches[T any](mu *sync.Mutex, items []T) iter.Seq[T] {
	return func(yield func(T) bool) {
		for some := range slices.Chunk(items, batch) {
			mu.Lock()
			for _, item := range some {
				if !yield(item) {
					mu.Unlock()
					return
				}
			}
			mu.Unlock()
		}
	}
}

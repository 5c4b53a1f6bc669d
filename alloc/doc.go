// Package alloc is a caching allocator for one device.
//
// # Structure
//
// The allocator maps segments, each one physical allocation, and carves blocks
// out of them. A block never crosses a segment, so whoever has registered a
// segment has registered every block in it.
//
//	Allocator   all segments, in a B-tree by address; the limit; the watchers
//	  Stream    a heap and a timeline
//	    heap      the stream's segments; their free blocks, ordered for best fit
//	    timeline  how far the device has got on the stream
//
// A segment belongs to one stream for life. A freed block is reused on that
// stream at once, since the stream runs in order. Everything else waits for the
// device: a block that other streams used ([Allocator.RecordStream]) or that is
// pinned ([Allocator.Pin]) stays pending until that work ends, and a segment is
// unmapped only after an event has shown its stream to be past its last free.
// The allocator never makes one stream wait for another.
//
// A cache hit takes the stream's lock, and makes no driver call and no heap
// allocation. There are two exceptions: a stream that passes its share of a peak
// locks all streams to settle the statistics, and [Torch] first polls any pending
// frees. A miss takes these steps until one succeeds:
//
//  1. Complete the pending frees that have finished, and search again.
//  2. Map a new segment. [Lean] first gives idle segments back.
//  3. Release the idle segments of every stream, wait for pending frees, search
//     again and map again, for as long as something in flight could help.
//  4. Ask the function given to [WithOOMHandler], and go back to 3 if it says so.
//
// Placement depends only on the sequence of calls: ties go to the newer segment,
// then the lower offset. Timing decides only when a pending free completes, and
// whether a wait to release a segment runs out.
//
// # Locks
//
// In the order in which they are taken:
//
//	heap.reaping   one goroutine at a time polls a heap's pending frees
//	Allocator.mu   segments, streams, watchers, and the totals
//	heap.mu        one stream's blocks; several only under Allocator.mu
//
// A timeline's locks are held round event calls, and with neither of the last two.
// Those two are never held round a driver call, a wait, a subscriber or the
// out-of-memory handler. The only foreign code that runs under them is a
// [Watcher] taking note of a lease.
package alloc

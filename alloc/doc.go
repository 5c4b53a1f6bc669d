// Package alloc is a caching allocator for one device.
//
// # Structure
//
// The allocator maps segments, each one physical allocation, and carves blocks
// out of them. A block never crosses a segment, so whoever has registered a
// segment has registered every block in it.
//
//	Allocator   all segments, in a B-tree by address; the limit; the watchers
//	  Pool        a limit, a policy and statistics
//	  Stream      a timeline: how far the device has got on it
//	    heap        the segments of one stream in one pool, and their free blocks
//	  host        a second Allocator, of pinned host memory
//
// A freed block is reused on its own stream at once, since the stream runs in
// order. Everything else waits for the device: a block that other streams used
// ([Allocator.RecordStream]), that is pinned ([Allocator.Pin]) or that a [Graph]
// holds stays pending until that work ends, and a segment is unmapped, or handed to
// another stream, only after an event has shown its stream to be past its last free.
// The allocator never makes one stream wait for another.
//
// A cache hit takes the heap's lock, and makes no driver call and no heap
// allocation. A heap that passes its share of a peak locks all heaps to settle the
// statistics, unless it is the only one at work. Streams that keep passing a share between
// them book their peaks under one lock for a while instead.
// Pending frees are polled first under [Torch], and where they are many.
// Captures, stacks, debug mode and PyTorch's tuning always take the slow path.
// A miss takes these steps until one succeeds:
//
//  1. Complete the pending frees that have finished, and search again.
//  2. Map a new segment. If that would set a new high, [Lean] and [Tight] first wait
//     for pending frees, take over another stream's idle segment, or release idle ones.
//  3. In the default pool, borrow from a pool that is [Lent].
//  4. Release the idle segments of every stream and pool, wait for pending frees,
//     search again and map again, for as long as something in flight could help.
//  5. Ask the function given to [WithOOMHandler], and go back to 4 if it says so.
//
// Placement never depends on addresses: ties go to the newer segment, then the
// lower offset. Timing decides only when a pending free completes, whether a wait to
// release a segment runs out, and whether Lean finds releases costly and allows itself
// more memory. A [Lockstep] pool is free of all three.
//
// # Locks
//
// In the order in which they are taken:
//
//	Pool.turn      one pause, resume or close at a time
//	debugger.mu    debug mode's checks
//	heap.reaping   one goroutine at a time polls a heap's pending frees
//	lobby          held only while waiting for Allocator.mu, by those who want every lock
//	Allocator.mu   segments, pools, streams, watchers, and the totals
//	heap.mu        one heap's blocks; several only under Allocator.mu
//
// "Every lock" means Allocator.mu and each heap.mu. What is written under every
// lock can be read under any one. Graph.mu, labelTable.mu, joint.mu and recorder.mu come last.
// A stack is captured with none of them held.
//
// A timeline's locks are held round event calls, and with neither Allocator.mu nor heap.mu.
// Those two are never held round a driver call, a wait, a subscriber, a log line or the
// out-of-memory handler. The only foreign code that runs under them is a
// [Watcher] taking note of a lease.
package alloc

// Package alloc is a caching allocator for one device.
//
// To map device memory takes a fraction of a millisecond, and to unmap it one must wait for the
// device. So the allocator maps large segments, keeps them, and carves blocks out of them.
// Once those fragment it turns to pages, and maps the idle ones at a second address instead of releasing them. While a
// communicator that needs it is attached, each new block lies in one segment, so to register the segment is to register the block.
//
// To use the package, start at [New], [Allocator.Alloc] and [Allocator.Free]. The rest of this comment is about its inside.
//
// # Glossary
//
//   - A segment is one physical allocation at one address. It is idle while no block in it is in use.
//     It is either whole, and holds its blocks entirely, or a mapping of a page.
//   - A range is addresses that one heap has reserved. A page is a physical allocation that is mapped in ranges, perhaps several times.
//     One of its mappings is current, and the others are aliases. A hole is a free block of a range that a large block could fit in.
//   - Reserved bytes are those in whole segments and in pages.
//   - A block is a part of a whole segment, or of a range, where it may span pages. It is live from Alloc to Free, then perhaps pending, and then free.
//     The statistics use PyTorch's words: allocated means live, and active means live or pending.
//   - A block's padding is the free bytes that were skipped to align it (aligned.go).
//   - Garbage is the [Managed] blocks that the program can no longer reach.
//   - A transient stream is another library's, which may destroy or capture it without notice. It is out of reach except
//     during a call that names it. A followed capture is one that has begun without notice (transient.go).
//   - A heap's backlog is its pending frees. They pile up while the host runs ahead of the device.
//   - To reap is to complete the pending frees whose work has ended.
//   - A size pool is small (blocks up to 1 MiB) or large. The two never share a segment.
//   - A stream is a queue of work that the device runs in order, some time after the host has enqueued it.
//   - A [Pool] is a set of segments with a name, a policy, a limit and statistics.
//   - A heap has the segments of one stream in one pool, and at most one range. An orphan is a heap whose stream has closed.
//   - The cache is all free blocks. A hit is a request that its heap serves from the cache, and a miss is any other.
//   - To release a segment is to give it back to the driver. To take one over is to move it to another heap, still mapped.
//     To reclaim is to do either, in order to stay within the budget.
//   - A block pins its segment: while the block is in use, the segment cannot be released.
//   - The peak is the most bytes that were ever live at once.
//   - The budget is how much may be reserved before a miss reclaims. The allowance is the memory that the budget
//     grants beyond the peak, so that a loop can stop calling the driver. The leeway is the bound on the allowance.
//   - A timeline tracks how far the device has got on a stream. A point on it is the work enqueued up to some moment.
//   - A [Hold] is a use of blocks that no stream shows, such as a collective.
//     If that work fails, a peer may still write to the blocks. They are then tainted, and are not reused until the peers have stopped.
//   - A capture records a stream's work in a [Graph] instead of running it. The stream is muted meanwhile: no point on it can be checked.
//   - The timeout bounds a wait that a call cannot succeed without. The patience bounds a wait that only saves memory.
//   - A watcher, such as a communicator, is offered a lease on each segment. A claimed lease keeps the segment mapped.
//     A watcher that cannot release a lease abandons it, and the segment then stays mapped until the allocator closes.
//   - A subscriber is a function of the program's that is told of events.
//
// # The life of a block
//
//	      Alloc         Free, if others have used it           their work ends
//	free -------> live ------------------------------> pending ---------------> free
//	                '---------------------------------------------------------> free
//	                    Free, if only its own stream has
//
// A stream runs in order, so it can have a block again at once, even while earlier work on the block is
// still queued. Any other use must be waited for: that of another stream ([Allocator.RecordStream]), a hold,
// or a [Graph]. The allocator never makes a stream wait in order to reuse a block. It polls from the host, and a miss may block its caller to do so.
//
// A hit (fastpath.go) takes the heap's lock, and makes no driver call and no garbage. Now and then it takes other
// locks to keep the peaks exact. Captures, stacks, debug mode and PyTorch's tuning send every request down the slow path.
//
// A miss (slowpath.go, reclaim.go and retry.go) takes these steps until one serves the request:
//
//  1. Complete the pending frees that have finished, and search the heap and the pool's orphans.
//  2. Ask the policy for a plan, wait for the backlog if the plan says so, reclaim what the plan names, and map a segment.
//     A [Lockstep] pool waits for its older pending frees instead of reclaiming.
//     If the plan shows fragmentation, or the heap has a range already, put pages under a hole instead (paging.go).
//  3. In the default pool, borrow a block from a pool that is [Lent]. Then release what the policy names after a refusal, and map again.
//  4. Collect garbage, if any [Managed] block is live (managed.go). Release every idle segment that could help, wait for
//     pending frees, map again, and take any free block, whatever it pins. Repeat that for as long as something in flight could help.
//  5. Call the function given to [WithOOMHandler], and go back to step 4 if it says so.
//
// # The life of a segment
//
//  1. A miss maps it. Subscribers get SEGMENT_ALLOC, and watchers are offered leases. Then it joins a heap (segment.go).
//  2. Whenever it becomes idle, the heap notes the point on its stream, and the next miss lists it (idle.go).
//  3. Once that point has passed, another heap can take it over, or it can be retired, which takes it out of its heap for good (release.go).
//     An orphan's stream has finished, so its segments can be taken over even with blocks in use.
//  4. It is withdrawn: subscribers get SEGMENT_FREE, and the leases are recalled.
//  5. When the last lease has ended, it is unmapped.
//
// A page's mapping lives the same life, but for being taken over (placement.go). An alias is retired when it is in the way of
// another page, and before its own page is. Package pages explains how a page passes between mappings and between streams.
//
// To pause a pool withdraws its segments too, but they keep their heaps, blocks and addresses (pause.go).
//
// # The parts
//
// This package is the coordinator. It alone takes the allocator's and the heaps' locks. The
// packages in alloc/internal each do one job, do not import this one, and are tested alone:
//
//	arena       splits and joins one heap's blocks, and finds a free one
//	pages       the mappings in a range, and the steps that put pages under a block
//	policy      decides where a block goes, what to map and what to reclaim, from data alone
//	fence       timelines, points and holds, and the queue of pending frees
//	lifecycle   the phase of a segment, and its leases
//	stats       counts, with exact peaks over all streams
//	history     numbers events, keeps them, and delivers them to subscribers
//	oom         names the blocks that pin segments, and decides whether a handler is making progress
//	wait        polls until nothing blocks, and remembers what did
//
// The others serve one feature each, or are small data structures. A new policy goes in
// package policy, whose comment lists the steps. This package keeps each heap's placer and the
// budget, heeds the policy's traits, and carries out its plans. It also applies a few of PyTorch's settings that are not about placement.
//
// Placement never depends on addresses. Timing decides when a pending free completes, and whether a busy
// stream or watcher lets go of an idle segment in time. In a [Lockstep] pool it decides neither.
//
// Pinned host memory is cached by a second Allocator, whose device is that memory (host.go).
//
// # Locks
//
// They are taken in this order:
//
//	Allocator.closing   one Close at a time
//	Pool.turn           one pause, resume or close of a pool at a time
//	debugger.checker    debug mode's checks
//	Allocator.mu        segments, pools, streams, watchers and limits
//	heap.mu             one heap's blocks; a goroutine holds several only under Allocator.mu
//
// "Every lock" means Allocator.mu and each heap.mu, so what is written under every lock can be read under any
// one. The small locks that say so, and those of the inner packages, come last, except for a timeline's and the order of a pool's graphs, which are held around driver calls.
//
// Allocator.mu and heap.mu are never held around a driver call, a wait, a log line or a callback of the
// program's. A function returns with the locks that it was called with. Under the race detector, package lockrank checks
// that those two locks are held where they are needed. On a sample of their uses, it also checks
// their order, and that they are not held where they must not be.
package alloc

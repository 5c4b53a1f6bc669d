// Package hooks keeps every segment of an allocator registered with every
// communicator that is attached to it. Anything with a register and a deregister
// call can attach: NCCL, an RDMA card, GPUDirect Storage.
//
// # Rules
//
//  1. Whoever holds a target's lock finds every segment registered with it, once.
//  2. A segment is deregistered everywhere before it is unmapped. Until then it
//     stays mapped and counted.
//  3. Attaching takes the segments there are and subscribes to the rest in one step.
//  4. Close and Abort deregister all that a target holds, go on past errors, and
//     never call it afterwards. Abort works while a collective hangs.
//  5. A failed registration fails the target, for good, and not the allocation.
//  6. Hooks do local work only, in attach order.
//  7. A target that is stuck stops neither allocation nor other targets. At the
//     memory limit, a bounded wait for it ends in an error that names it.
//
// # Pages
//
// A target needs each block in one registration. So while it is attached, the
// pools that it takes make no new pages, and place new blocks in whole segments.
// Each mapping of a page from before is a segment, and is registered like any other.
// A block from before may span several, and [Attachment.Covers] is then false.
//
// # How
//
// NCCL allows one thread in a communicator, and any call may block on a peer. So
// each [Attachment] has a lock, and two queues that the allocator appends to:
//
//	offers    segments to register: by whoever holds the lock, on taking it and
//	          before letting it go
//	recalls   segments to deregister: by a worker goroutine, which queues for
//	          the lock like anyone else
//
// An allocation that maps a segment has the worker register it, and waits a
// bounded time for that, unless the application holds the lock or the target is
// still being seeded. It never calls a target itself, so a target cannot hang it.
//
// # Locks
//
// In the order in which they are taken: Attachment.turn, the target's lock; the
// allocator's locks; Attachment.mu, which guards the queues and is never held
// round a call to the target or to the allocator.
package hooks

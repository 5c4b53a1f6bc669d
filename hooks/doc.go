// Package hooks keeps every segment of an allocator registered with every target that is attached to it.
// A target is anything with a register and a deregister call: an NCCL communicator, an RDMA card, GPUDirect Storage.
//
// To bring your own, implement [Target], call [Hooks.Attach], and give it work through [Attachment.Use]:
//
//	attached, err := mem.Hooks.Attach("card", card)
//	done, err := attached.Use(ctx, block, stream, func(h hooks.Handle) error { return card.Send(h, block) })
//	// ... the card says that the transfer has ended ...
//	done()
//
// # Rules
//
//  1. Whoever holds a target's lock finds every segment of its pools registered with it, once.
//     [Attachment.Use] registers what a block of any other pool needs.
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
// A target needs each block in one registration. Each mapping of a page is a segment, and
// is registered like any other, but a block may lie across several.
//
// A [SpanTarget] can register those as one span. [Guard.Use] makes a span when a block
// first needs it, of that block's pages alone, since a span's first use has a cost for each page.
// The span then serves every block inside it. When one of its pages is to be unmapped, the span is
// deregistered first, and that waits for the work that may use it, on whichever of its pages.
//
// While any other target is attached, the pools that it takes make no new pages, and place
// new blocks in whole segments. A block from before may still span pages, and Use then refuses it.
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
// still registering its seed, which is the segments that were there before it.
// The allocation never calls a target itself, so a target cannot hang it.
//
// # Locks
//
// In the order in which they are taken: Attachment.targetLock, the target's lock; the
// allocator's locks; Attachment.mu, which guards the queues and is never held
// around a call to the target or to the allocator.
package hooks

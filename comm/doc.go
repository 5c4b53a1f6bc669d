// Package comm runs collectives on blocks, with every segment registered.
//
// A [Comm] is one rank of a group. It is an [Engine], which moves the bytes, attached to an allocator's
// hooks. Package nccl makes them for GPUs, and package local for ranks in one process on any device.
//
// # Operations
//
// With n ranks, and blocks measured in one rank's share:
//
//	method         send            recv            in place
//	AllReduce      1               1               the same block
//	AllGather      1               n               send is the rank's slice of recv
//	ReduceScatter  n               1               recv is the rank's slice of send
//	Broadcast                      1               always; in a batch, the root may give a separate send
//	Reduce         1               1, on the root  the same block
//	Gather         1               n, on the root  as AllGather
//	Scatter        n, on the root  1               as ReduceScatter
//	AllToAll       n               n               no
//	Permute        1               1               no
//	Send, Recv     1               1
//
// A wrong size, type, root or overlap matches [alloc.ErrInvalid], and nothing is sent. A rank can check only its own
// arguments. Where ranks disagree, NCCL hangs or gives wrong data; `segalloc hang` finds the call, and package local refuses it.
//
// An operation runs on the group's own stream, after what is already on the stream that it is given. That
// stream does not wait for it, unless the group is [Inline]; see [Work].
//
// # Order
//
// Every rank must issue a group's collectives in the same order. A device runs the operations of all its groups one after
// another, in the order of issue, so ranks that share several groups must agree on that order too. If they do not, they time out, and
// `segalloc hang` names them. A group that hangs holds up the device's other groups until it is aborted.
//
// [Run] overlaps the collectives that package overlap finds safe. Work under [Comm.Lock], launches of graphs, package
// peer's copies and [Unordered] groups are outside the order, and it is the caller's job to keep those from deadlocking.
//
// A launch may block until the peers launch too, so give each rank in a process its own goroutine, or use [Together]. Otherwise the
// first call times out, and says so. A blocked launch holds its communicator's lock, which a deregistration needs.
// So an EmptyCache that the peer's launch is waiting for ends at the allocator's timeout, with an error that names the communicator.
//
// # Registration
//
// NCCL hangs if one rank's buffer is registered and its peer's is not, and a rank cannot see its peers' blocks. So the
// ranks agree on a [Registration] when the group is made, and by default every block that the engine gets is registered.
//
// A group takes every pool that is not [alloc.ByInvitation], or else those of [hooks.Hooks.WithPools], and those of [Comm.AddPool]. It registers
// each of their segments when it is mapped. A segment of any other pool is registered when a collective first uses it, and that pool goes on paging.
//
// # Spans
//
// An engine needs each block in one registration, and a block in pages may lie across several segments. A group
// that [Comm.TakesSpans] registers those as one span, and its pools go on paging.
//
//   - A span is made when a collective first needs it, of that block's pages alone. It serves every block inside it, and replaces the spans inside it.
//   - Before a page is unmapped, its spans are deregistered. So the page stays in the cache until the collectives
//     that may use those spans have ended, and until the graphs that hold such collectives are closed.
//   - A span may never be idle. Once the allocator has waited 0.2 seconds for one of its pages, the
//     next collective on the span first waits for the earlier ones, for up to a second.
//
// # Staging
//
// Any other group keeps the pools that it takes to whole segments while it is attached. A block from before it, or of a pool that it does not
// take, may still span pages. Such a block is staged, as is one that is too long for a span: it is copied into a registered block before the
// operation, and out of it afterwards. That changes no result and no order. It costs the copies, and a block of the operand's size until the
// operation ends. An operation in place needs one such block, and a slice that lies in one page needs none.
//
// The staging block comes from the operand's pool, or from the default pool if that is full or closed. A captured operation tries the
// graph's pool first, unless that is in lockstep; a block from any other pool stays until the graph is closed. If there is no memory,
// the error says so, nothing has been sent, and the group can still be used. Its peers wait until the rank calls again.
//
// To avoid staging, allocate the block after the group is made, in a pool that it takes, or use a pool without pages ([alloc.PoolPages]).
//
// # Graphs
//
// If the caller's stream is being captured, an operation is recorded on that stream, and its Work is done at once. NCCL
// remembers such a registration after it is dropped, so for as long as the communicator exists:
//
//   - a pool with a segment that a captured collective has used cannot be paused;
//   - the addresses of such a segment, and of any that was registered during a capture, are not used again;
//   - if one of those segments is a page, its pool makes no new pages.
//
// An adopted communicator exists until [Comm.Gone]. The graph cannot be launched once the group has ended or failed.
// A launch through [alloc.Graph.Launch] is work of the group's, with the timeout. A graph of the application's own
// is watched only if it is launched between [Comm.Lock], [Guard.Use] of its stream, and [Guard.Unlock].
//
// # Failure
//
// A group fails when its oldest operation has taken the timeout, when the engine or a registration reports an error, when a peer
// dies or aborts, or on [Comm.Fail]. From then on no work succeeds. The watchdog dumps the device's last 2,048 operations, tells
// the peers, and aborts the communicator. The process lives, and the device's other groups go on.
//
// Unfinished work and later calls get an [*AbortError]. One fault can reach each rank as a different cause, so recover on
// [ErrAborted], with [Comm.Regroup]. An operation can finish on some ranks and fail on others.
//
//	what fails                        what becomes of the memory
//	a registration                    the allocation succeeds, and other communicators go on
//	a deregistration                  the segment stays mapped until the communicator is destroyed,
//	                                  or else until the allocator closes
//	a launch, or a peer               the group keeps its segments until the revoke
//	a launch that ignores the revoke  its goroutine and its segments are lost, and Abort times out
//	a call that hangs                 allocation goes on, and the communicator's segments stay cached
//	                                  until its timeout; at the memory limit, the error names it
//
// The timeout runs for a group's oldest work, through its waits for the caller's stream and for the peers, and through NCCL's
// connecting in the first operation. It starts again whenever earlier work on the device ends, so a long queue that
// moves is safe, and it pauses while the process is stopped. A group behind a hung one can time out too.
//
// A kernel that is revoked ends like one that worked, and so do its peers'. So work succeeds only if no failure is known after its
// event. Across machines, a peer's notice may still be on its way then, so the work also needs the link's lease; see [Link].
// An abort there waits until each peer has heard or can hold no lease, which takes up to about 4 seconds.
//
// # Failed work is no result
//
// A stream goes on after work that it has waited for fails, with wrong data. That holds for [Work.Before], [Inline], a graph's launch and the
// streams given to [Guard.Use], and for any stream that then waits for such a stream with [alloc.Stream.Wait]. Its Download and
// Synchronize then return the failure, until the application deals with it in one of these ways:
//
//   - it regroups or shrinks the group;
//   - it closes or aborts the group, either after some call has returned the failure, or before it makes a new group.
//     So an abort from a signal handler hides nothing;
//   - it calls [alloc.Stream.ClearFailure], on this stream and on each that has inherited the failure.
//
// If results leave the device in another way, such as a copy to pinned memory, call Synchronize before you trust them.
// A second group that sends data from such a stream fails too, unless the application had the error before. If that
// operation had been issued already, it can finish on the other ranks before they hear.
//
// Free the blocks of failed work, and allocate new ones. A peer may still write to them, so they come back only once every rank on the machine
// has aborted or died, and Abort waits up to a second for that. Until then an out-of-memory error says how much they hold, and memory that has
// nothing else in it can still be released. In a lockstep pool they come back only when a request would fail without them.
// With an adopted communicator, or with NVLink between machines, they are never reused.
//
// # Writing an engine
//
// Implement [Engine], call [Attach], and pass package commtest on every rank. The engine gets operations as a [Launch] of
// [Task] values. Spans, windows and the return of failed work's blocks need [Featured]. [ReadOptions] gives the options that an engine must heed.
//
// An operation goes like this:
//
//	check the arguments    a mistake is an error, and changes nothing
//	stage                  unless the engine takes spans, a block that spans pages gets one to stand in for it
//	take the lock          which registers the segments that were waiting
//	hold the blocks        they may be freed at once, but are not reused
//	register               what the blocks still lack: a span, or a segment of a pool that was not selected
//	order the stream       the group's own unless Inline, after the caller's and the device's last operation
//	launch                 the engine's few kinds of Task make up all the others
//	record an event        and let the lock go; the Work ends with that event
//
// # States
//
// A communicator has a phase, which only rises, and at most one failure (state.go):
//
//	                               Close, once the work has ended
//	attaching --> running ---------------------------------------------> destroyed --> released
//	    |            |                                                       ^
//	    '------------'--> (failed) --> revoked --> deregister and abort -----'
//
// A failure can come in any phase, and Abort makes one if there is none. An adopted communicator without
// a timeout stays in its phase after a failure, until the application closes or aborts it. The hooks drive
// the last three phases, through the methods of target (teardown.go). The watchdog releases what they could not yet.
//
// # Locks
//
// In the order in which they are taken: the scratch memory's, the attachment's, the turn in
// the device's order, Work.mu. The backlog's, the order's own and the recorder's come last, and nothing is called
// under them. The watchdog waits for no others, and for the driver only briefly.
package comm

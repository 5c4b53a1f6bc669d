// Package comm runs collectives on blocks, with every segment registered.
//
// A [Comm] is one rank of a group. It is an [Engine], which moves the bytes,
// attached to an allocator's hooks. Package nccl makes them for GPUs, and
// package local for ranks in one process on any device.
//
// An operation goes like this:
//
//	check the arguments    a mistake is an error, and changes nothing
//	stage                  unless the engine takes spans, a block that spans pages gets one to stand in for it
//	take the lock          which registers the segments that were waiting
//	hold the blocks        they may be freed at once, but are not reused
//	register               what the blocks still lack: a span, or a segment of a pool that was not selected
//	order the stream       the group's own unless [Inline], after the caller's and the device's last operation
//	launch                 the engine's few kinds of [Task] make up all the others
//	record an event        and let the lock go
//
// The [Work] that it returns ends with that event.
//
// # Order
//
// Every rank must issue a group's collectives in the same order. A device runs the
// operations of all its groups in the order of issue, so ranks that share several groups
// must agree on that order too. [Run] overlaps those that package overlap finds safe.
// A launch may block until the peers launch too, so give each rank in a process its
// own goroutine, or use [Together].
//
// # Registration
//
// NCCL hangs if one rank's buffer is registered and its peer's is not, and a rank cannot see its peers' blocks. So the
// ranks agree on a [Registration] when the group is made, and by default every block that the engine gets is registered.
// A block that spans pages needs a span for that. An engine that takes none gets a staging
// block in its place, and the launch copies to and from that on its own stream.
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
// # Failure
//
// A timeout, an error of the engine or word from a peer fails the group. Then:
//
//	no more work succeeds  a kernel that is revoked ends like one that worked
//	leave the order        a launch that never returns must not hold up the device's other groups
//	dump                   the device's recent operations, for package flight
//	report                 work and calls fail with an [*AbortError]
//	tell the peers         before the revoke, which ends their kernels too
//	abort                  revoke, deregister, destroy
//
// A stream that has waited for failed work reports it from Download and Synchronize. The blocks of
// failed work are not handed out again until the peers have stopped, since a peer may still write to them.
//
// A group that sends data from such a stream fails too, unless the application already knew (inputs.go).
//
// Work succeeds only if no failure is known after its event. Across machines, a peer's word
// may still be on its way then, so the work also needs the link's lease; see [Link].
//
// The timeout runs for a group's oldest work, through its waits for the caller's stream and for
// the peers. It starts again whenever earlier work on the device ends, and stops while the process does.
//
// # Graphs
//
// If the caller's stream is being captured, an operation is recorded on that stream, and its
// Work is done at once. Its segments cannot be paused while the communicator exists, and their
// addresses are not used again. The graph cannot be launched once the group has ended or failed.
// A launch through [alloc.Graph.Launch] is work of the group's, but is outside the device's order of issue.
//
// # Locks
//
// In the order in which they are taken: the scratch room's, the attachment's, the turn in
// the device's order, Work.mu. The backlog's, the order's own and the recorder's come last, and nothing is called
// under them. The watchdog waits for no others, and for the driver only briefly.
package comm

// Package comm runs collectives on blocks, with every segment registered.
//
// A [Comm] is one rank of a group. It is an [Engine], which moves the bytes,
// attached to an allocator's hooks. Package nccl makes them for GPUs, and
// package local for ranks in one process on any device.
//
// An operation goes like this:
//
//	check the arguments    a mistake is an error, and changes nothing
//	stage                  a block that spans pages gets a registered one to stand in for it
//	take the lock          which registers the segments that were waiting
//	hold the blocks        they may be freed at once, but are not reused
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
// # Staging
//
// A block from before the communicator may span pages, and so lie in no one registration. Whether it does
// differs between ranks, and NCCL hangs if one rank's buffer is registered and its peer's is not. So
// the engine gets a staging block in its place, and the launch copies to and from that on its own stream.
//
// # Failure
//
// A timeout, an error of the engine or word from a peer fails the group. Then:
//
//	no more work succeeds  a kernel that is revoked ends like one that worked
//	dump                   the device's recent operations, for package flight
//	report                 work and calls fail with an [*AbortError]
//	tell the peers         before the revoke, which ends their kernels too
//	abort                  revoke, deregister, destroy
//
// The blocks of failed work are never handed out again, since a peer may still write to them.
//
// The timeout runs for a group's oldest work, through its waits for the caller's stream and for
// the peers. It starts again whenever earlier work on the device ends, and stops while the process does.
//
// # Graphs
//
// If the caller's stream is being captured, an operation is recorded on that stream, and its
// Work is done at once. Its segments cannot be paused while the communicator exists, and their
// addresses are not used again. The graph cannot be launched once the group has ended or failed.
// Its launches have no timeout, and are outside the device's order of issue.
//
// # Locks
//
// In the order in which they are taken: the scratch room's, the attachment's, the
// lane's, Work.mu. The backlog's and the recorder's come last, and nothing is called
// under them. The watchdog waits for no others, and for the driver only briefly.
package comm

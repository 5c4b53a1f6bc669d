// Package comm runs collectives on blocks, with every segment registered.
//
// A [Comm] is one rank of a communicator. It is an [Engine], which moves the
// bytes, attached to an allocator's hooks. Package nccl makes them for GPUs, and
// package local for ranks in one process on any device.
//
// An operation goes like this:
//
//	check the arguments    a mistake is an error, and changes nothing
//	take the lock          which registers the segments that were waiting
//	pin the blocks         they may be freed at once, but are not reused
//	launch                 on the caller's stream
//	mark the stream        and let the lock go
//
// The [Work] that it returns ends when the stream passes the mark. If that is
// after an abort has begun it has failed, whatever the engine says, and its
// blocks are never handed out again, since a peer may still write to them.
//
// Every rank must issue the same operations in the same order. A launch may block
// until the peers launch too, so give each rank in a process its own goroutine.
//
// # Graphs
//
// On a stream that is being captured, an operation is recorded and not run. Its
// segments cannot be paused while the communicator exists, and their addresses are
// not used again. The graph cannot be launched once the communicator has ended or failed.
//
// # Locks
//
// The attachment's lock comes first, then Work.mu. Comm.mu guards only the list
// of unfinished work, and nothing is called under it.
package comm

// Package ipc lets other processes of the same user on the machine map a block, given only a short string.
//
// The owner of the block calls [Exporter.Export], and sends the [Handle] and the offset by any means. A receiver calls [Open],
// and finds the block at that offset in the [Mapping]. A handle may be opened any number of times, by any number of processes,
// the owner's among them. It may also never be opened.
//
// While a mapping is open, the block's memory stays the block's. The owner may free the block, but its memory is not
// reused until the last mapping has been closed, or its process has ended. Resize and Pause refuse meanwhile, with [alloc.ErrBusy].
// A handle whose block has been freed before Open is stale. Nothing here orders the work of one process against another's.
//
// A mapping has the whole segments under the block, so a receiver can read and write the other blocks in them too.
// Treat a handle as a password, and use an [alloc.NoSplit] pool to keep other blocks from the receiver.
//
// # How it works
//
// A handle has the name of the exporter's socket, its password, and the number that the exporter has given the block.
// Each end checks that the other is the same user's. When a receiver presents a handle, the exporter puts the block under a hold,
// and exports its segments as file descriptors, a few at a time. Both ends close those before the receiver asks for more, so a block may span more
// pages than a process may open files. The connection then stays open for as long as the mapping, and its end releases the hold.
// So each mapping takes one descriptor in each of the two processes.
//
// The package needs Linux, and a device that is a [device.Sharer], which a host device is only if it is configured as Shareable.
// Otherwise its errors match [errors.ErrUnsupported]. The processes must be in one network namespace, since the socket is an abstract one.
package ipc

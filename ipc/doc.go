// Package ipc lets other processes of the same user on the machine map a block, given only a short string.
//
// The owner of the block calls [Exporter.Export], and sends the [Handle] and the offset by any means. A receiver calls [Open],
// and finds the block at that offset in the [Mapping]. A handle may be opened any number of times, by any number of processes,
// the owner's among them. It may also never be opened: the exporter keeps nothing for it.
//
// A handle stands for the whole segments under the block, so a receiver can read and write the other blocks in them too.
// Treat it as a password.
//
// # What the caller sees to
//
// The owner keeps the block live for as long as receivers use it, and neither resizes it nor pauses its pool. A pool that is
// resumed has new memory under the same handles, which earlier mappings do not see; [alloc.NewExportHold] makes Pause refuse.
// Nothing here orders the work of one process against another's.
//
// # How it works
//
// A handle has the name of the exporter's socket, its password, a range of addresses, and a digest of the IDs of the
// segments there. So its length does not depend on the number of segments. When a receiver presents it, the exporter looks the
// range up in the allocator, and refuses if the digest is another by now. Otherwise it exports the segments as file descriptors,
// a few at a time. Both ends close those before the receiver asks for more, so a block may span more pages than a process may open files.
//
// The package needs Linux, and a device that is a [device.Sharer]. Otherwise its errors match [errors.ErrUnsupported].
// The processes must be in one network namespace, since the socket is an abstract one.
package ipc

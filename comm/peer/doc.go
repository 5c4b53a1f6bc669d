// Package peer maps a block into the other ranks of an NVLink domain, and permutes by copying straight into it.
//
// The package is experimental. Nothing in it has run on several physical GPUs: its GPU tests put two or
// four ranks on one. Multi-node NVLink and fabric handles have run only against fakes.
//
// # Mapping
//
// [Map] is collective. Each rank hands in a block, and gets a [Buffer] with the address of every block in its domain.
// A domain is the ranks whose GPUs have the same cluster UUID and clique, in any order of ranks. Without [WithFabric],
// or without a fabric, it is one machine. Processes with different host names or network namespaces count as different machines.
//
//	the other rank is                 its memory comes      a permute goes
//	in this process                   directly              by copy
//	on this machine                   as a file descriptor  by copy
//	on another machine of the domain  as a fabric handle    through the communicator
//	outside the domain                not at all            through the communicator
//
// Each route is tried, since GPUs claim fabric handles on machines that do not permit them. If one rank is refused
// a route, it logs why, and its whole domain does without that route and those below it in the table.
// [Buffer.Domain], [Buffer.Route] and [Buffer.Copies] give the result.
//
// Descriptors travel over abstract Unix sockets, which leave no file and stop listening when Map returns. Each end checks
// the other's user, and a password that was sent through the communicator. So the ranks of a machine must run as one user.
//
// # Failure
//
// A buffer and its communicator fail together, so the peers learn of it too.
//
//	cause                                                   error
//	the oldest permute outlasts the communicator's timeout  matches comm.ErrTimeout
//	a peer dies or fails                                    *comm.PeerError
//	the communicator fails, or is aborted or closed         the communicator's
//	the buffer's stream crashes                             matches device.ErrFault
//	ctx ends while Permute or Close waits for a peer        the context's
//	the ranks of a copy give different sizes                matches alloc.ErrInvalid, on the sender
//	ranks close different buffers                           matches alloc.ErrInvalid, on the first to see it
//
// No stream is left waiting for a peer. One that has waited with [Work.Before] goes on with wrong data, and its Download and
// Synchronize report that. It is first held back until the communicator has failed on every rank, for a second
// at most, so that what it passes on through that communicator or its buffers is no success.
//
// A copy that is enqueued cannot be taken back. It waits for a receiver that lives for up to a second after the failure,
// and then runs. If that is before the receiver's earlier work has ended, the work may read the new bytes, so
// the stream that the receiver gave to Permute reports the failure too. [Buffer.Close] is still needed after a failure.
//
// Copies are not among a dump's operations. When a permute times out, `segalloc hang` quotes its
// error, which names the ranks that it copies to and from. [Buffer.DetectStuck] says more.
//
// # Limits
//
//   - Permutes cannot be captured in a graph, or work in place.
//   - Sizes are compared only between the ranks of a copy.
//   - Copies need host memory from the virtual-memory calls, which came with CUDA 12.2; only 13.0 has been
//     tried. Without it, blocks are mapped and permutes go through the communicator.
//   - Each buffer costs a stream, 2 MiB of pinned host memory, and two sockets for each rank in another process of the machine.
//   - On host devices, descriptors need Linux and host.Config.Shareable. Simulated devices share nothing.
//
// # A transfer
//
// Each rank has a signal page: counters in host memory that the machine's other ranks and
// devices have mapped. They do the work of events. For permute number n:
//
//	receiver                              sender
//	stream: ready = n
//	host:   posted = n            ---->   host:   wait for posted
//	                                      stream: wait for ready
//	                                      stream: copy
//	                                      stream: done = n
//	host:   wait for sent         <----   host:   sent = n
//	stream: wait for done
//
// The hosts' steps put each signal in its queue before the wait for it, so streams
// that share a hardware queue cannot deadlock. Every rank posts before it waits,
// sends before it receives, and calls the communicator last, so hosts cannot either.
// Counters only rise, so a later permute cannot hide an earlier one, as recording
// an event again would.
//
// The counters are written and awaited with cuStreamWriteValue64 and cuStreamWaitValue64. CUDA's interprocess events
// would not do: a stream that waits for a killed process's event stays stuck, even if the event is
// recorded again or destroyed, and the process leaves a file in /dev/shm. The CPU can raise a counter.
//
// A rank that fails writes a notice on its signal page, and later raises the counters that its stream waits
// for. That work then ends like any other, so an outcome is read in this order: the counter, then the notices.
//
// # Locks
//
// Buffer.turn admits one permute at a time, and is held while it waits. Buffer.mu
// comes after it. Nothing that can block is called under mu: a driver or a
// communicator can be stuck behind the very stream that a failure has to free.
package peer

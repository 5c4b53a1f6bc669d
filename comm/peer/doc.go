// Package peer maps a block into the other ranks of an NVLink domain, and
// permutes by copying straight into it.
//
// [Map] is collective. Each rank hands in a block, and gets a [Buffer] with the
// address of every block in its domain. Memory travels directly inside a process,
// as a file descriptor inside a machine, and as a fabric handle beyond. Where one
// rank is refused a route, its whole domain does without.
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
// # Failure
//
// A buffer and its communicator fail together. The rank then writes a notice on its
// signal page. Once every rank's communicator has failed, it raises from the CPU the counters
// that its stream waits for. That work ends like any other, so an outcome is read in
// this order: the counter, then the notices.
//
// # Locks
//
// Buffer.turn admits one permute at a time, and is held while it waits. Buffer.mu
// comes after it. Nothing that can block is called under mu: a driver or a
// communicator can be stuck behind the very stream that a failure has to free.
package peer

// Package stress tries to break an allocator, its hooks and its communicators. It is
// the harness behind `segalloc stress`, and takes any device, communicator or target.
//
// A run is a series of rounds of up to 10 seconds. Each round opens an allocator on every device, under
// the next policy and a limit that is too small for the load. Half of the allocators also get a setting, such
// as stacks or debug mode. The round then runs these goroutines at once, which the code calls actors:
//
//	workers         allocate, fill, read back, resize and free, across streams and pools
//	maintenance     empties the cache, pauses pools and takes snapshots; one for each device
//	target drivers  attach targets, use them, make them stall and close them; one for each device
//	a group driver  makes groups of all the devices, runs collectives, and closes or aborts them
//
// At its end the round audits the statistics, frees everything, and counts what is left.
// Activities that need an optional interface of package device, or a second rank, are left out where there is none.
//
// # What it finds
//
// Three things look for faults, and none of them trusts the allocator's own records. The bytes that were written
// are read back while streams are delayed; of a block of over 48 KiB, both ends and a random part. A model knows
// which blocks must not be handed out. And a monitor around each device and target checks every call.
// Besides wrong bytes and leaks, they report these as violations:
//
//   - A call that breaks one of the rules of package hooks, or that maps more than the limit.
//   - Memory that is reused or unmapped before an event has shown its earlier work to be over. The monitor follows
//     the order of the streams, so it finds this even if the bytes came out right, or the device holds none.
//   - A page that is in use through two mappings at once.
//   - A collective whose buffer lies in no one registration, or a page that is deregistered before its span.
//   - Blocks that overlap, a stale free that is accepted, or statistics and snapshots that do not add up.
//   - An error that neither an injected fault nor short, paused or busy memory explains.
//   - A panic on one of the harness's goroutines. A panic on a communicator's own goroutine ends the process.
//   - A step that takes longer than Config.Timeout, or an activity that never succeeds.
//
// The monitor sees only calls and their results, so it believes an Unmap or a Deregister that returns nil. To catch one that
// keeps something, compare the device's Available before and after the run, and have the Close of your engine or
// target return an error if it still holds a registration. That error is then a violation.
//
// # Pages
//
// A target that takes no spans keeps its pools in whole segments. So that pages are tested too, one pool seldom has a target,
// and every other round has no target in its first half. These activities of the report show how much of a run met pages:
//
//	page_churn              steps that left holes among large blocks, in the pool that seldom has a target
//	page_map, page_alias    new pages, and further mappings of a page
//	spanning_block          blocks that lay on several mappings
//	resize_in_pages         resizes that grew a block and kept some of its memory
//	target_attach_to_pages  targets that attached to a pool with live blocks that span
//	collective_on_span      collectives whose buffers all spanned
//
// # On a GPU
//
// Ranks that share a GPU can deadlock in the driver, so the harness keeps other driver calls out while they launch a
// collective. It makes no capture while a group is being made or ended, never captures a collective, and does not use debug mode.
// With Config.Faults, no deregistration fails twice, since NCCL's abort can crash on what is then left.
package stress

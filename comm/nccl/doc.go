// Package nccl makes communicators with NVIDIA's NCCL, which it loads at run time: it needs no SDK and no cgo.
//
// [Library.Join] makes a group of a job's processes, [Library.CreateAll] one of this process's GPUs, and [Library.Create]
// one rank of any. [Library.Adopt] takes a communicator that the application made itself. In each case
// every segment of the allocator stays registered with it, so NCCL can move blocks without a copy.
//
// # Versions
//
//	before 2.27.3     refused
//	2.27.3 to 2.28.6  no revoke: communicators are non-blocking, which is slower, and an abort
//	                  leaves registrations under unfinished work to NCCL, which can crash a peer
//	from 2.28.7       communicators are blocking, and an abort revokes first
//	from 2.30.3       two ranks can share a GPU, for tests; see SharedGPUVersion
//	from 2.30.7       windows; see comm.Comm.RegisterWindows
//	from 2.31.2       collectives on the copy engines; see comm.CopyEngines
//	from 2.32.3       spans are registered, and so are all pools under NVLS
//
// Of these, 2.28.3, 2.30.7 and 2.32.3 have been run, all on one GPU, with up to four processes.
// Several machines were imitated by processes that pose as hosts on loopback.
//
// # What is registered
//
// NCCL hangs if one rank's buffer is registered and its peer's is not. So the ranks agree on their [Terms] when the
// communicator is made. By default every block that NCCL gets is registered, whichever blocks the ranks pass. None is if any rank has
// [comm.NoRegistration], NCCL_LOCAL_REGISTER=0, NCCL_CUMEM_ENABLE=0 or NCCL_P2P_USE_CUDA_MEMCPY=1.
//
// Registration allows zero copy, and NCCL decides whether to use it. `segalloc doctor` probes a machine. In your own program, set
// NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG NCCL_DEBUG_FILE=/dev/stderr, and look for "IPC register buffer" and
// "IPC reuse buffer". Without the file setting a piped log is lost, since Go exits without flushing C's output.
//
// # Spans
//
// From 2.32.3, where each rank has its own process, a communicator takes spans: it registers adjacent pages as one. NCCL passes
// each page to the peers at the span's first use, which takes up to 0.8 ms a page. A block of more than 8,192 pages, or
// of more than a quarter of the limit on open files, is staged. Package comm describes spans and staging.
//
// No other communicator takes spans: older versions fault on one, ranks that share a process hang, and an
// adopted communicator's ranks are not known. NCCL_MULTI_SEGMENT_REGISTER=0 on any rank switches spans off too.
//
// # NVLS
//
// NVLS is NCCL's use of multicast, on machines with NVSwitch. It has run here only against a fake, which follows NCCL's source.
//
// From 2.32.3 all pools are registered there. Earlier versions bind the ranks' registered segments to each other, and hang
// if the ranks pair them differently from one call to the next. So where they can bind, a communicator
// registers nothing, and the log says so. They cannot bind if any of these holds:
//
//   - the GPUs have no multicast, or NCCL_NVLS_ENABLE=0;
//   - two ranks share a process, as after CreateAll, and NCCL_SINGLE_PROC_MEM_REG_ENABLE is not set;
//   - no machine has two ranks;
//   - the ranks are on multi-node NVLink, which a group knows only with [comm.WithFabric].
//
// Where they can, every rank may ask for a lockstep pool, or one with a source, through [hooks.Hooks.WithPools] or
// [comm.Comm.AddPool]. Other pools then stay unregistered, so in each operation all ranks must pass blocks of that pool, or none.
// Keep its segments few and large, since each takes one of the machine's 128 multicast objects.
// [hooks.Hooks.WithAllPools] on every rank registers everything, for ranks that place all their blocks alike.
//
// # Graphs
//
// [Load] sets NCCL_GRAPH_REGISTER to 0, and graphs still get zero copy from the communicator's own registrations. If you turn it on,
// NCCL registers captured buffers by itself, even where the ranks have agreed not to because of NVLS or pages. NCCL then
// also crashes when it frees a communicator whose graph was still running, or was the application's, at the revoke.
// Such an abort therefore leaves NCCL's own memory allocated, and logs a warning.
//
// # Aborts
//
// A revoke lets the peers' kernels end with wrong data and no error from NCCL, so a rank tells its peers first. On one machine
// that goes through a small file in /dev/shm, or else in the temporary directory, and holds even for a stopped process. Across
// machines it goes through the link. Ranks on several machines that were given no link make one: each listens on a free port
// of the network that NCCL uses, with a random secret. Without a link, a killed peer on the same machine shows only as a timeout.
//
// NCCL's revoke waits for the communicator's other ranks in the process, so aborting one rank aborts those that the same [Library] has made.
//
// Where NCCL cannot use the driver's host memory, as in a container without SYS_NICE, its revoke also waits for a peer on the machine
// that is stopped. Abort then times out, and the segments stay registered until that peer goes on or dies. Other groups are not held up.
package nccl

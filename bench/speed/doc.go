// Speed times the allocator. On a GPU, the same run times its peers: PyTorch's allocator called from C++, with and
// without expandable segments, cuMemAllocAsync with its release threshold at the maximum, and cuMemAlloc.
//
// "make bench" takes these steps, and SPEED='-run Churn' passes flags on. "speed -help" lists the flags.
//
//	go build -o bin/speed ./bench/speed
//	bench/torch/build.sh bin/speed-peer
//	bin/speed -peer bin/speed-peer bench/traces/*.pickle.gz > bin/speed.txt
//	bench/speed/tables.sh bin/speed.txt
//
// The second step needs PyTorch, g++ and CUDA's headers, and only the first and the last need Go.
// Without a GPU, speed times segalloc alone, on host memory. An allocator that fails is left out of that case,
// and a peer that hangs twice is left out of the run. The other results stand, and the exit status is 1.
//
// The samples are in Go's benchmark format, and tables.sh gives them to benchstat. It shows medians, and
// compares each allocator with segalloc: "+400%" in a table of times means five times as long. Other uses:
//
//	bench/speed/tables.sh -format csv -filter '/phase:warm .unit:ns/op' bin/speed.txt
//	bench/speed/tables.sh -col /record -filter .name:Recording bin/speed.txt
//	benchstat before.txt after.txt
//
// # Cases
//
// The allocator "segalloc" has the default policy, lean, and "segalloc-torch" has the policy torch.
// cuMemAlloc is too slow for the replays. A pair is an allocation and its free.
//
//   - Replay/phase=first is an allocation or free in one pass over a trace, from an empty cache. It has three samples.
//   - Replay/phase=settling is the mean of the same over passes 2 to 10, as one sample.
//   - Replay/phase=warm is the same after nine passes in a row that took no memory from the device, or after 60 passes.
//   - Latency is each operation of a warm pass: the median, the 99th percentile and the worst. It has six samples.
//   - Statistics times nothing. It counts the statistics of PyTorch's that segalloc-torch equals after the first pass.
//   - Pair is a pair on 1 to 16 goroutines with a stream each, as wall time over all pairs.
//   - TwoBlocks is a pair when one goroutine allocates 4 KiB and 8 KiB, and frees them in that order.
//   - RoundStreams is a pair of 4 KiB when one goroutine uses 16 streams in turn.
//   - OneStream is a pair of 4 KiB when 16 goroutines share one stream.
//   - CrossStream is a pair with a RecordStream of an idle stream before the free. For cuMemAllocAsync, that is an event
//     and a wait. In segalloc, frees of 4 KiB share an event. A block of 64 MiB has its own, which is still pending
//     at the next request, so that request misses and polls the event rather than map more memory.
//   - FirstBlock is one allocation from an empty cache, on a device that is open already.
//   - Recording is a pair, and an operation of a warm replay of the last trace, with a full history,
//     with a subscriber that does nothing, or with a history and stacks.
//   - Attached is a pair, and an allocation that maps a segment, with 0 to 64 communicators.
//     They are local communicators of one rank, so the time does not include NCCL's registration.
//   - Churn frees one of 1,000 blocks of 512 bytes to 256 KiB, and allocates another. The blocks are alone, or begin
//     adjacent or evenly scattered among a million others of up to 2 KiB.
//   - Seeding attaches a communicator to the 10,000 segments of a NoSplit pool, while another goroutine allocates.
//
// Seeding and the recorded replay always run on the back end sim. Beside times, the samples have these units:
//
//   - efficiency-% is the peak of requested bytes as a percentage of the peak of reserved bytes.
//   - passes-to-settle is the last pass that took memory from the device.
//   - passes-that-grew counts the passes that took memory during a warm sample.
//   - clock-ns is the part of each latency that reading the clock takes. It is read once after each operation.
//   - B/block is the growth of Go's heap over the number of live blocks, without the caller's own copies of Block.
//   - ops-meanwhile and worst-ns are the other goroutine's operations during a seeding, and the slowest of them.
//
// Read the three phases of a replay together. The policy lean saves memory by mapping pages where a block needs them,
// so it makes more driver calls in the first passes, and a warm figure does not include those.
//
// # Method
//
// Times on a shared machine can drift by half within a minute, so compare only figures of one run. Each peer stays alive
// in a process of its own, and the allocators take turns, one sample each, with another going first in each round.
// If the device lacks room for all of them on a trace, they run in batches, with segalloc and PyTorch in the first.
//
// Each allocator times its own loop, with the same calls and sizes, and repeats it until a sample takes about -benchtime.
// Each resets its peak statistics before a pass, and frees what is left after it, outside the timed part.
// None sees SEGALLOC_CONF or PyTorch's variables, and no kernels run. Threads wait for each other before they start,
// and the time is from the first start to the last end. PyTorch is called through raw_alloc_with_stream,
// raw_delete and recordStream, with no tensors and no Python.
package main

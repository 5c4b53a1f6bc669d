// Package snapfile reads and writes snapshot files.
//
// It reads PyTorch's snapshots, its own, the traces and raw memory timelines of PyTorch's profiler, and the logs of RMM.
// It reads data only: nothing in a file is ever executed, and a file that is made to exhaust memory is refused with [ErrLimit].
//
// It writes PyTorch's schema, so that pickle.load, torch.cuda._memory_viz and PyTorch's viewer open the file.
// What only this module knows goes in keys that they ignore.
//
// # What is read
//
// Files are told apart by their contents, and each kind may be gzipped. Text may be UTF-8, or UTF-16 with a byte-order mark.
//
//   - A pickle of protocol 2 to 5, from Python or from PyTorch's C++ writer, as torch.cuda.memory._dump_snapshot writes it.
//   - The same as JSON, as json.dump writes it, with any indentation, NaN and Infinity.
//   - A page that trace_plot, segment_plot or profile_plot of torch.cuda._memory_viz returns, from PyTorch 2.1 on,
//     also after a browser has saved it as HTML. The last reads as a memory timeline.
//     A page made with filter_freed=True lacks the freed blocks, and so the true peak. The snapshot's notes say when that may be so.
//   - The JSON of the profiler's export_chrome_trace or tensorboard_trace_handler.
//   - What the profiler's export_memory_timeline writes to a name that ends in .raw.json.gz.
//   - The CSV that RMM's logging adaptor writes.
//
// The refusal of another kind of file names that kind if it can be recognised, as with pprof profiles, XPlane traces,
// Nsight reports, flight dumps, the output of memory_stats and memory_summary, files of weights and archives.
//
// # PyTorch's snapshots
//
// Every layout since PyTorch 2.0 is read, and so is the bare list of segments that torch.cuda.memory_snapshot returns.
// Little is required:
//
//   - The top level needs "segments" or "device_traces".
//   - A segment needs "address" and "total_size".
//   - A block needs "size", and a "state" of active_allocated, active_pending_free (or active_awaiting_free) or inactive.
//   - An event needs "action", and also "addr" and "size" if it is about a block or a segment.
//
// A block without an address follows the one before it. A block of PyTorch 2.0 takes its stack and its requested size
// from its "history". Events with unknown actions are kept, and the analyses pass over them. The snapshot has a note if
// such an event has a size. An event's label is PyTorch's "user_metadata". A dict there gives a label such as
// "layer=3, phase=forward", and is written back as the dict.
//
// When segalloc is PyTorch's allocator, _dump_snapshot writes segalloc's segments, pages and events without segalloc's keys.
// In such a file, allocator_settings["PYTORCH_CUDA_ALLOC_CONF"] is "backend:segalloc", alone or before a comma and
// segalloc's settings. The file is read as segalloc's, with the policy and the limit of those settings on each device,
// and a conversion keeps the mark. The file does not give the device's size. So an analysis sees memory
// that others took only if they took it during the trace, and has to infer the cap of a memory fraction.
//
// # Profiler traces
//
// The profile must have been made with profile_memory=True. A trace has no segments, streams or requested sizes,
// so it shows who holds memory, but not how the cache is fragmented.
//
//   - "[memory]" and "[OutOfMemory]" events become allocations, frees and failures, by device and in order of time.
//     The CPU's are read, as device 0, only if there are no others.
//   - "Total Allocated" and "Total Reserved" give the bytes at each moment, so the peaks are the allocator's own.
//     A fall just before a failure becomes a cache_flush event.
//   - Memory from before the profile becomes a block for each part that the trace frees, and one block
//     labelled "before the profile" for the rest.
//   - "user_annotation" events, including ProfilerStep#N, become annotations.
//   - "python_function" and "cpu_op" events give the stacks. Without with_stack=True, they hold only operators.
//
// The profiler misses the calls of threads that it does not follow. The totals stay right, and a note says how far
// the blocks differ from them. PyTorch 1.9 recorded no addresses or totals, so its frees are matched by size,
// as in a timeline. A trace that merges several processes on one device is refused.
//
// # Raw memory timelines
//
// A timeline is one device's tensors, shown as device 0. It has only the memory that the profiled code used,
// so its peak may be below the allocator's. Each block's label is PyTorch's category, such as PARAMETER or GRADIENT.
// A tensor that changes category is freed and allocated again.
//
// The file has no addresses. They are made up, and a free is matched with the newest block of its size and category.
// So the sums by category are PyTorch's, but a single block's lifetime may not be.
// The .json and .html forms of a timeline have no blocks, and are refused.
//
// # RMM logs
//
// A log needs the columns Action, Pointer, Size and Stream. It reads as one trace, on device 0, with no segments or stacks.
// A row "allocate" becomes an alloc event, "free" becomes free_requested and free_completed, and "allocate failure" becomes oom.
// The column Time has no date, so times count from midnight on 1 January 1970. If any row's time is not HH:MM:SS,
// with or without a fraction, the trace has no times.
//
// The separator may be a comma, a semicolon, a tab or "|", with or without quotes. Columns may have any order and letter
// case, and lines any ending. Up to 19 lines above the header are passed over, as are blank rows, "#" comments and repeated headers.
//
// RMM does not flush its log, so the log of a program that was killed ends in the middle of a row. That row is left out,
// with a note. A last row that only lacks its line end is kept if earlier rows have its stream. Any other bad row is an error that
// names its line and the cause. That includes a size that is not in plain digits, such as 1,048,576 or 1.05E+09, a whole row
// that begins with "#", and a pointer that is freed twice, or allocated again before it is freed.
//
// # What is written
//
// A pickle is of protocol 4, and uses only the opcodes that PyTorch's viewer knows. It holds each stack once, whereas JSON
// spells the stack out at every event. JSON integers are exact, but JavaScript and older versions of jq round those above 2^53.
//
// The top level gains the key "segalloc", a dict of these:
//
//   - "version" is [Version].
//   - "source" says what made the recording: segalloc, pytorch, pytorch-profiler, pytorch-timeline or rmm.
//   - "devices" is a list of {device, backend, name, capacity, limit, pools}. A pool is {name, policy, limit}, and a limit of 0 is none.
//   - "dropped_events" is a list of {device, events}, which counts the events that came before the trace and were not kept.
//   - "registrations" is a list of {device, complete_from_seq, held}. It is left out without a history.
//   - "profiles" is a list of {device, blocks, totals}: the blocks that were live before a profiler's trace, and the allocator's
//     {seq, allocated_size, total_size} wherever the events do not imply them. It is left out if it is empty.
//   - "notes" says what the reader of the original file left out or assumed. It is left out if it is empty.
//
// These keys are left out if their values are zero or empty:
//
//   - A segment has "segment_id", which counts from 1 and is never reused, and "pool_name". It is "paused" if it has addresses
//     and no memory, and "releasing" if it has left the cache and is not yet unmapped. "registered" names the
//     communicators that hold it, or any of its pages.
//   - A block has "label".
//   - An event has "pool_name" and its number, "seq". The number is given only where it is not the previous
//     event's plus 1. The first event's is 1 unless it says otherwise.
//
// PyTorch has no action for a registration, so "held" has an entry for each that succeeded and was in force at any time from
// the first event on. It has the target's name as "holder", and the segment's "segment_id", "addr" and "size".
// The target held the segment at event n if from_seq <= n < until_seq. "from_seq" may lie before the trace, and "until_seq" is absent
// if the target still holds the segment. "from_us" and "until_us" are the times, if a history was being kept then.
// Each mapping of a page has entries of its own, even if "segments" leaves it out. A pause ends an entry, and the resume begins another.
// No entry is missing for the events from "complete_from_seq" on.
//
// Pages are written as PyTorch's expandable segments. A page appears once, at the address where it is or was last in use.
// Neighbouring pages form one segment with "is_expandable", so a block that spans them is one block, while the trace has
// each page's own size. A page that is made or given back is a segment_map or a segment_unmap, whereas whole segments
// have segment_alloc and segment_free. A page that goes into use at another address is a segment_unmap and a segment_map,
// even if it was mapped there already. So the events give the reserved bytes at every moment, and overstate the driver calls,
// which num_device_alloc in the statistics counts. A block that is resized is a free and an allocation.
//
// # What a conversion keeps
//
// Keys that the model has no field for, and values of an unexpected type, are kept in its Extra fields and written back.
// So Python finds a current PyTorch snapshot that has been through JSON and back equal to the original, but for the key "segalloc".
// These things change:
//
//   - Segments are sorted by device and address.
//   - An older layout gains the keys that the current one always has, and active_awaiting_free becomes active_pending_free.
//   - In unknown keys, tuples and sets become lists, and bytes and the keys of dicts become strings.
//   - A negative address or stream is taken as the same 64 bits unsigned, and a whole float such as 512.0 as an integer.
//   - Whatever is not UTF-8 in a string becomes U+FFFD.
//
// # Limits
//
// There is no largest file. What a file may cost grows with its size as stored:
//
//   - It may take 2 GiB of memory, and 128 bytes more for each byte that has been read. An event takes about 200 bytes.
//     Repetition that takes time and no memory counts against an allowance of the same size, in nanoseconds.
//   - Gzip data may unpack to 2 GiB, and 40 bytes more for each byte that has been read, or 500 if it begins with the key "segalloc".
//     A file that stays within this is read to its end, in a time that grows with its size.
//   - On Linux, it may take three quarters of the memory that the process has left under its control group,
//     its resource limits and the machine's size.
//
// So a gzipped file of more than ten million nearly equal events may be refused as a bomb, even if [Write] made it.
// So may
// gigabytes of JSON with stacks from another writer. Either opens once it is unpacked.
//
// Cap a reader's memory with a control group or ulimit -d. Under ulimit -v, Go's runtime reserves about 700 MiB as it starts,
// and glibc 64 MiB for each thread. The command prevents the latter if it is built with cgo; any other program needs MALLOC_ARENA_MAX=1.
//
// The other limits are fixed:
//
//   - Values nest 200 levels deep, and 100 within an unknown key.
//   - A string has 16 MiB, a number 1,024 digits, and a run of white space in JSON or a row of a log 1 MiB.
//   - A size is 64 PiB, and all sizes together 4 EiB. A failed request may be larger.
//   - A device ordinal is 4,095, and a log has 4,096 streams.
package snapfile

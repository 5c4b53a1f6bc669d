/* segalloc: a caching GPU memory allocator, for C, C++ and Rust. Link with -lsegalloc.
 *
 * Any thread may make any call. A call that fails returns a status other than SEGALLOC_OK,
 * sets the handle or pointer at out to zero (but see segalloc_resize), and segalloc_last_error says why.
 * The id of an allocator or a graph is never used twice, so a stale one is an error. Addresses are used again.
 *
 * A wait lasts at most timeout_ms, which is 30 s unless the settings say otherwise.
 *
 * The soname is libsegalloc.so.1. A later library of that name may add calls, statuses, flags and
 * statistics, and changes none: take a status that you do not know for SEGALLOC_FAILED.
 */
#ifndef SEGALLOC_H
#define SEGALLOC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum segalloc_status {
  SEGALLOC_OK = 0,
  SEGALLOC_INVALID = 1,       /* a bad handle, pointer, stream or setting; nothing has changed */
  SEGALLOC_OUT_OF_MEMORY = 2, /* the message explains where the memory is */
  SEGALLOC_BUSY = 3,          /* a wait ran out; the call can be made again */
  SEGALLOC_UNAVAILABLE = 4,   /* no driver, GPU or NCCL */
  SEGALLOC_FAULT = 5,         /* work on the device has crashed */
  SEGALLOC_CORRUPT = 6,       /* debug mode has found a stray write or a leak */
  SEGALLOC_ABORTED = 7,       /* the communicator has failed or been aborted */
  SEGALLOC_FORKED = 8,        /* this process is a fork of the one that loaded the library */
  SEGALLOC_FAILED = 9,        /* anything else, such as a file that cannot be written */
  SEGALLOC_INTERNAL = 10      /* a defect in the library; stop using the allocator */
} segalloc_status;

/* The message of this thread's last failure, or "". It lasts until the thread's next one. */
const char *segalloc_last_error(void);

/* ---- Allocators ---- */

typedef struct segalloc_allocator {
  uint64_t id;
} segalloc_allocator;

/* Opens a device. The back end is "cuda", "host", "sim" or "auto". Settings, if not NULL,
 * are as in "policy:tight,limit:8GiB", and apply after those of SEGALLOC_CONF.
 * This call and segalloc_nccl_attach read the environment, so no other thread may call setenv meanwhile. */
segalloc_status segalloc_open(const char *backend, int ordinal, const char *settings, segalloc_allocator *out);

/* Gives "cuda", "host" or "sim", to tell what "auto" chose. The text is never freed.
 * The CPU can read blocks of "host". Those of "sim" are addresses with no memory. */
segalloc_status segalloc_get_backend(segalloc_allocator allocator, const char **out);

/* Detaches the communicators, waits for the streams, and gives all memory back, live blocks too.
 * SEGALLOC_BUSY means that a communicator, a capture, a stream or a free is not done: end it, and call again.
 * No other failure is cured by waiting. */
segalloc_status segalloc_close(segalloc_allocator allocator);

/* Changes settings, such as "history:100000" or "limit:4GiB". */
segalloc_status segalloc_configure(segalloc_allocator allocator, const char *settings);

/* Gives the bound on a wait, for a caller that has waits of its own. */
segalloc_status segalloc_get_timeout(segalloc_allocator allocator, int64_t *milliseconds);

/* Waits for all work on the device, up to the timeout. During a capture that has been announced, it gives SEGALLOC_INVALID.
 * If a stream has waited for a collective that has failed, it gives that failure. */
segalloc_status segalloc_synchronize(segalloc_allocator allocator);

/* Caps the bytes reserved from the device. Zero removes the cap. */
segalloc_status segalloc_set_limit(segalloc_allocator allocator, size_t bytes);

/* Lets the kernels of another GPU use this allocator's memory.
 * cudaDeviceEnablePeerAccess does not cover it. */
segalloc_status segalloc_allow_peer(segalloc_allocator allocator, int ordinal);

/* ---- Streams ---- */

/* NULL is the default stream. On a GPU this is a cudaStream_t or CUstream of the primary
 * context, made by anyone, but not cudaStreamPerThread.
 *
 * A stream that you have made may be destroyed or captured without notice, since the allocator touches it
 * only in a call that is given it, and from segalloc_nccl_use to segalloc_nccl_unlock. So free with segalloc_free_on:
 * other streams can then have the memory sooner, and a capture that uses the block is noticed.
 *
 * The allocator may wait for the whole device instead: when memory has run out, after 64 streams have been destroyed,
 * and in segalloc_empty_cache, segalloc_resize, segalloc_graph_close and segalloc_close. That breaks
 * a capture for which segalloc_capture_begin has not been called. */
typedef struct CUstream_st *segalloc_stream;

segalloc_status segalloc_stream_create(segalloc_allocator allocator, segalloc_stream *out);

/* Makes a stream "kept": you promise to call segalloc_stream_close before the stream is destroyed, and
 * segalloc_capture_begin before it is captured. The library cannot tell a destroyed stream from a live one.
 * A cache hit on it then makes no driver call, and it never needs a wait for the whole device.
 * A stream from segalloc_stream_create counts as kept. */
segalloc_status segalloc_stream_keep(segalloc_allocator allocator, segalloc_stream stream);

/* Waits for the stream and forgets it, and destroys it if segalloc_stream_create made it.
 * Its blocks stay valid, and its cache passes to the other streams.
 * After SEGALLOC_BUSY it takes no new blocks, and you must call again. */
segalloc_status segalloc_stream_close(segalloc_allocator allocator, segalloc_stream stream);

segalloc_status segalloc_stream_synchronize(segalloc_allocator allocator, segalloc_stream stream);

/* Enqueues a call of kernel(argument), on another thread. Only the host back end has this.
 * The kernel must return: no exception or longjmp may leave it. */
segalloc_status segalloc_host_launch(segalloc_allocator allocator, segalloc_stream stream, void (*kernel)(void *),
                                     void *argument);

/* ---- Memory ---- */

/* Allocates a block for use on a stream, aligned to 512 bytes. Zero bytes, or a failure, give NULL. */
segalloc_status segalloc_alloc(segalloc_allocator allocator, size_t size, segalloc_stream stream, void **out);

/* Frees a block without waiting: work that is already enqueued on its stream may go on using it.
 * NULL is accepted. */
segalloc_status segalloc_free(segalloc_allocator allocator, void *block);

/* Frees a block as cudaFreeAsync does: after the work that any stream has by now. */
segalloc_status segalloc_free_on(segalloc_allocator allocator, void *block, segalloc_stream stream);

/* A cheaper free, for a block of any open allocator. The block waits, with up to 63 others, for the next
 * call of another kind by any thread, which frees them all. segalloc_find_segment, the calls for NCCL, and
 * calls that a subscriber makes do not free them. If freeing a block fails, a later segalloc_free_later returns
 * that failure, and accepts its own block all the same.
 * While another thread is freeing the waiting blocks, calls that depend on those frees wait for it. An allocation
 * waits only once it has failed, which counts in num_ooms, and then tries again.
 * Allocators on "sim" share addresses, so use this call with one of those at most. */
segalloc_status segalloc_free_later(void *block);

/* Changes a live block's size and keeps its contents, up to the smaller of the two sizes. It is ordered on the
 * stream that the block was allocated for, and copies only where pages do not allow otherwise. The block may
 * move: use the address at out from now on. After a failure the block is as it was, and out has its old address.
 * Unlike realloc, it refuses a NULL block and a size of zero.
 * Before it moves pages, it waits for the other streams that were recorded for the block.
 * If the block's stream is not kept, it waits for the whole device, and has finished when it returns. */
segalloc_status segalloc_resize(segalloc_allocator allocator, void *block, size_t size, void **out);

/* Finds the live block that holds an address, and the size that was asked for. If there is none, they are NULL and 0. */
segalloc_status segalloc_lookup(segalloc_allocator allocator, const void *address, void **block, size_t *size);

/* Says that work on another stream uses the block that holds an address. Once it is freed, it is not
 * reused until that stream has done all that was enqueued by then. To order the streams is your job. */
segalloc_status segalloc_record_stream(segalloc_allocator allocator, const void *address, segalloc_stream stream);

/* Gives idle segments back to the device, after waiting for the work that may still use them. */
segalloc_status segalloc_empty_cache(segalloc_allocator allocator);

/* ---- Pools ---- */

/* A set of whole segments. The id 0 is the default pool. */
typedef struct segalloc_pool {
  uint64_t id;
} segalloc_pool;

#define SEGALLOC_POOL_USE_ON_OOM 1u /* the default pool may use its free blocks when memory has run out */
#define SEGALLOC_POOL_NO_SPLIT 2u   /* each block has a segment of its own */

/* Zero it, and set what you need. It will only ever grow at the end. */
typedef struct segalloc_pool_options {
  const char *name;    /* for messages and snapshots; a number is added if it is taken */
  const char *policy;  /* "lean", "tight" or "torch"; NULL is the allocator's */
  uint64_t shown_as[2]; /* its pool_id in events and snapshots */
  unsigned flags;
  /* If these are set, they supply the segments, and must not call the library. map is called by the thread that
   * allocates, and returns a multiple of 512, or NULL if there is no memory.
   * unmap may be called by any thread, also after the pool is closed. */
  void *(*map)(void *argument, size_t size);
  void (*unmap)(void *segment);
  void *argument;
} segalloc_pool_options;

/* Pass sizeof *options as size. */
segalloc_status segalloc_pool_create(segalloc_allocator allocator, const segalloc_pool_options *options, size_t size,
                                     segalloc_pool *out);

/* As segalloc_alloc. In a pool that has graphs, a launch overwrites whatever was free when its capture ended. */
segalloc_status segalloc_pool_alloc(segalloc_allocator allocator, segalloc_pool pool, size_t size, segalloc_stream stream,
                                    void **out);

/* Allocates a block again at an address that it once had, with the same size and stream, and leaves its contents.
 * It is for the outputs of a graph. If the bytes are not free, it gives SEGALLOC_INVALID. */
segalloc_status segalloc_pool_alloc_at(segalloc_allocator allocator, segalloc_pool pool, void *address, size_t size,
                                       segalloc_stream stream);

/* Ends the pool's id whatever the status, and releases its idle segments. Its live blocks and its graphs stay valid. */
segalloc_status segalloc_pool_close(segalloc_allocator allocator, segalloc_pool pool);

/* Finds the segment that holds an address. If there is none, start is NULL. The pool is 0 also if it has been closed, or is a graph's own. */
segalloc_status segalloc_find_segment(segalloc_allocator allocator, const void *address, void **start, size_t *size,
                                      segalloc_pool *pool);

/* ---- Other processes ---- */

#define SEGALLOC_SHARED_SIZE 256

/* It stands for a block and the segments under it. A block always has the same text, and no other block ever does. */
typedef struct segalloc_shared {
  char text[SEGALLOC_SHARED_SIZE];
  size_t offset; /* of the block, from the start of those segments */
} segalloc_shared;

/* Lets any process of this user's on this machine map the live block that holds an address.
 * Keep the block until they have imported it. If it is freed after that, it is not reused until they have unimported it.
 * The device must be a GPU. */
segalloc_status segalloc_share(segalloc_allocator allocator, const void *address, segalloc_shared *out);

/* Maps the segments that the text of a segalloc_shared stands for. They count towards no limit or statistic. */
segalloc_status segalloc_import(segalloc_allocator allocator, const char *text, void **out);

/* Unmaps what segalloc_import gave. Work on it must have finished. */
segalloc_status segalloc_unimport(segalloc_allocator allocator, void *start);

/* ---- Statistics and snapshots ---- */

typedef struct segalloc_stat {
  int64_t current, peak;
  int64_t allocated, freed; /* all increases and all decreases, summed */
} segalloc_stat;

typedef struct segalloc_stat_by_size {
  segalloc_stat all, small_pool, large_pool; /* small is up to 1 MiB */
} segalloc_stat_by_size;

/* The names and meanings are those of torch.cuda.memory_stats. It will only ever grow at the end. */
typedef struct segalloc_stats {
  segalloc_stat_by_size allocation, active, inactive_split, segment;
  segalloc_stat_by_size allocated_bytes, active_bytes, requested_bytes, inactive_split_bytes, reserved_bytes;
  int64_t num_alloc_retries, num_ooms, num_oom_rejections, num_sync_all_streams, num_device_alloc, num_device_free;
  int64_t num_reclaims;  /* allocations that released idle segments first */
  int64_t num_handovers; /* idle segments that one stream took over from another */
} segalloc_stats;

/* Pass sizeof *out as size. Fields that the library does not know are set to zero. */
segalloc_status segalloc_get_stats(segalloc_allocator allocator, segalloc_stats *out, size_t size);
segalloc_status segalloc_reset_peak_stats(segalloc_allocator allocator);
segalloc_status segalloc_reset_accumulated_stats(segalloc_allocator allocator);

/* Keeps the latest events for snapshots, and discards those kept so far. Zero keeps none.
 * Memory for them is taken as they come. */
segalloc_status segalloc_record_history(segalloc_allocator allocator, size_t events);

/* Writes one snapshot of count allocators, of different ordinals. It is a pickle in PyTorch's schema, or
 * JSON if the path ends in .json; a further .gz has it gzipped. The file appears whole or not at all. */
segalloc_status segalloc_dump(const segalloc_allocator *allocators, size_t count, const char *path);

/* The structures below are lent to your functions for the length of a call, and will only ever grow at the end.
 * A stack in them is what a segalloc_stack_source has captured, or 0. */

typedef struct segalloc_segment {
  uint64_t id; /* it counts the allocator's segments from 1 */
  uintptr_t address, stream, stack;
  size_t size;
  segalloc_pool pool; /* as from segalloc_find_segment */
  uint64_t pool_id[2];
  int is_small;
  int is_pages; /* it is a run of pages, which PyTorch calls an expandable segment */
} segalloc_segment;

typedef enum segalloc_state { SEGALLOC_INACTIVE, SEGALLOC_ALLOCATED, SEGALLOC_PENDING_FREE } segalloc_state;

typedef struct segalloc_block {
  uintptr_t address, stack;
  size_t size, requested;
  segalloc_state state;
} segalloc_block;

/* The actions are PyTorch's. */
typedef enum segalloc_action {
  SEGALLOC_ALLOC = 1,
  SEGALLOC_FREE_REQUESTED,
  SEGALLOC_FREE_COMPLETED,
  SEGALLOC_SEGMENT_ALLOC,
  SEGALLOC_SEGMENT_FREE,
  SEGALLOC_OOM,
  SEGALLOC_SNAPSHOT,
  SEGALLOC_SEGMENT_MAP,
  SEGALLOC_SEGMENT_UNMAP
} segalloc_action;

typedef struct segalloc_event {
  segalloc_action action;
  int ordinal;
  uintptr_t address, stream, stack;
  size_t size;
  size_t device_free; /* for SEGALLOC_OOM */
  uint64_t pool_id[2];
  int64_t unix_microseconds;
} segalloc_event;

typedef struct segalloc_visitor {
  void (*segment)(void *argument, const segalloc_segment *);
  void (*block)(void *argument, const segalloc_block *);
  void (*event)(void *argument, const segalloc_event *);
  void *argument;
} segalloc_visitor;

/* Takes a snapshot, and passes it to the functions that are not NULL: each segment in the order of addresses, followed by
 * the blocks that tile it, and then the history, oldest first. No exception or longjmp may leave a function that the library calls. */
segalloc_status segalloc_visit(segalloc_allocator allocator, const segalloc_visitor *visitor);

/* Has a function told of SEGALLOC_SEGMENT_ALLOC before any block of a segment is handed out, and of SEGALLOC_SEGMENT_FREE before the
 * segment is unmapped, until the allocator closes. It runs on the thread that causes the event, and must not allocate or empty the cache. */
segalloc_status segalloc_subscribe(segalloc_allocator allocator, void (*subscriber)(void *argument, const segalloc_event *),
                                   void *argument);

typedef struct segalloc_frame {
  const char *function, *file;
  int64_t line;
} segalloc_frame;

/* The frames of several stacks. Stack i has the indices from ends[i - 1], or 0, up to ends[i], innermost first. */
typedef struct segalloc_frame_table {
  const segalloc_frame *frames;
  size_t frame_count;
  const uint64_t *indices;
  const size_t *ends;
} segalloc_frame_table;

/* The stacks of your language, for events, blocks and dumps. */
typedef struct segalloc_stack_source {
  /* Returns a new handle for the calling thread's stack, or 0. It may also be called by one of the library's own threads. */
  uintptr_t (*capture)(void);
  /* Looks stacks up for a dump. The table must stay valid until the same thread calls this again. */
  void (*resolve)(const uintptr_t *stacks, size_t count, segalloc_frame_table *out);
  /* Is called by one of the library's own threads, some time after the last use of a handle. */
  void (*release)(uintptr_t stack);
} segalloc_stack_source;

/* Records stacks from now on, or with NULL stops that. An allocator has one source for life: another gives SEGALLOC_INVALID.
 * A block from segalloc_free_later would get the stack of whichever call frees it. */
segalloc_status segalloc_record_stacks(segalloc_allocator allocator, const segalloc_stack_source *source);

/* ---- CUDA graphs ---- */

/* A graph's claim on memory. */
typedef struct segalloc_graph {
  uint64_t id;
} segalloc_graph;

/* Call it before cudaStreamBeginCapture, if the stream is kept or graphs are to share memory. Until segalloc_capture_end, blocks for the stream come from a
 * pool that the graph keeps: that of *share if share is not NULL, or else a new one.
 * Meanwhile the allocator cannot see any stream's progress. So it reuses less, and calls that wait for
 * streams (segalloc_stream_close, segalloc_graph_close, segalloc_nccl_detach) wait for the capture too. */
segalloc_status segalloc_capture_begin(segalloc_allocator allocator, segalloc_stream stream,
                                       const segalloc_graph *share, segalloc_graph *out);

/* As segalloc_capture_begin, with a pool from segalloc_pool_create. */
segalloc_status segalloc_capture_begin_in(segalloc_allocator allocator, segalloc_stream stream, segalloc_pool pool,
                                          segalloc_graph *out);

/* Says that another stream is in the capture. Call it before that stream's first
 * segalloc_alloc or segalloc_record_stream in it. */
segalloc_status segalloc_capture_include(segalloc_allocator allocator, segalloc_graph graph, segalloc_stream stream);

/* Call it after cudaStreamEndCapture, whether that succeeded or not. After SEGALLOC_BUSY, call again. */
segalloc_status segalloc_capture_end(segalloc_allocator allocator, segalloc_graph graph);

/* Ends the claim of a graph that will not be launched again. It waits for the streams that the
 * allocator knows: wait for launches on any other yourself. Live blocks stay valid. */
segalloc_status segalloc_graph_close(segalloc_allocator allocator, segalloc_graph graph);

/* ---- NCCL ---- */

/* An ncclComm_t of libnccl.so.2, or of the library that SEGALLOC_NCCL names. If the program has not loaded that
 * library, as when NCCL is linked statically, calls give SEGALLOC_UNAVAILABLE. No watchdog aborts the communicator. */
typedef struct ncclComm *segalloc_comm;

/* NCCL may use NVLS on a GPU with multicast, unless NCCL_NVLS_ENABLE is 0. Before 2.32.3, ranks whose
 * blocks lie differently can then hang, so nothing is registered there, and NCCL copies. This flag registers anyway. */
#define SEGALLOC_ATTACH_DESPITE_NVLS 1u

/* This flag, which excludes the other, registers only the pools of segalloc_nccl_add_pool, and the segments that segalloc_nccl_use needs. */
#define SEGALLOC_ATTACH_NO_POOLS 2u

/* Registers every segment with the communicator, now and from now on. NCCL allows one thread in a
 * communicator, so hold segalloc_nccl_lock around your own calls on it until it is detached.
 * Set NCCL_GRAPH_REGISTER=0 and NCCL_NVLS_UB_SIZE=0 before you first use NCCL, which reads them once. Otherwise
 * an abort may leak NCCL's memory, or time out once a peer has died.
 * After SEGALLOC_BUSY it is not usable, but still held: call segalloc_nccl_detach. */
segalloc_status segalloc_nccl_attach(segalloc_allocator allocator, segalloc_comm comm, unsigned flags);

/* Registers a pool's segments, now and from now on. It takes the lock. Where NVLS keeps the communicator
 * from registering, it gives SEGALLOC_INVALID, unless the pool has a map function of its own. */
segalloc_status segalloc_nccl_add_pool(segalloc_allocator allocator, segalloc_comm comm, segalloc_pool pool);

/* Undoes that. It takes the lock, and waits for the communicator's work for so many milliseconds, or for the timeout if that is less. */
segalloc_status segalloc_nccl_remove_pool(segalloc_allocator allocator, segalloc_comm comm, segalloc_pool pool, int milliseconds);

/* Use it in place of ncclCommGetAsyncError on a non-blocking communicator that is attached. The library makes that call too,
 * and two at once can crash. It gives an ncclResult_t, and needs no lock. */
segalloc_status segalloc_nccl_get_async_error(segalloc_comm comm, int *out);

/* Hold the lock around each NCCL call, or from ncclGroupStart to ncclGroupEnd. It is not reentrant.
 * If this fails, the lock is not held. */
segalloc_status segalloc_nccl_lock(segalloc_allocator allocator, segalloc_comm comm);

/* Says, under the lock and before the NCCL call, that work on the stream touches the block that holds
 * an address. It registers what is new, and keeps the block from reuse until that work has ended.
 * While a communicator is attached, each new block lies in one segment. An older block may span pages, and gives
 * SEGALLOC_INVALID: attach before you allocate, or set pages:False. */
segalloc_status segalloc_nccl_use(segalloc_allocator allocator, segalloc_comm comm, const void *address,
                                  segalloc_stream stream);

/* Lets the lock go in any case. It fails if the communicator was aborted meanwhile, whatever NCCL returned. */
segalloc_status segalloc_nccl_unlock(segalloc_allocator allocator, segalloc_comm comm);

/* Waits for the work, and deregisters every segment. The communicator stays alive. Call it before ncclCommDestroy,
 * since the library cannot tell a destroyed communicator from a live one.
 * After SEGALLOC_BUSY, call it again before you destroy the communicator.
 * SEGALLOC_ABORTED means that segalloc_nccl_abort has destroyed it meanwhile. */
segalloc_status segalloc_nccl_detach(segalloc_allocator allocator, segalloc_comm comm);

/* Use it in place of ncclCommAbort, and not under your own lock. It frees a thread that hangs in NCCL,
 * waits for that thread's unlock, deregisters every segment and destroys the communicator.
 * Tell the other ranks yourself: NCCL can let their work end with wrong data and no error.
 * Abort a process's ranks side by side, a thread each. After SEGALLOC_BUSY, call it again.
 * After SEGALLOC_INVALID the communicator is not attached, and this call has not destroyed it. */
segalloc_status segalloc_nccl_abort(segalloc_allocator allocator, segalloc_comm comm);

#ifdef __cplusplus
}
#endif

#endif

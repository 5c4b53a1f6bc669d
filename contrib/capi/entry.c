/* The library's entry points. Go does not survive a fork, so none enters it in a child.
 * Addresses that are not the CPU's cross as integers, which Go's collector ignores. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"
#include "entry.h"
#include "later.h"

static int forked; /* written only in a new child, which has one thread */
static pthread_key_t last_error;

/* A thread that has ever called Go enters it once more as it exits, through this pointer of the Go runtime's,
 * unless the pointer is null. In a child that entry can wait for ever for one of the parent's threads. */
extern void (*x_crosscall2_ptr)(void (*)(void *), void *, int, size_t);

static void on_fork(void) {
  forked = 1;
  x_crosscall2_ptr = NULL;
}

__attribute__((constructor)) static void start(void) {
  pthread_key_create(&last_error, free);
  pthread_atfork(NULL, NULL, on_fork);
}

void keep_error(char *message) {
  free(pthread_getspecific(last_error));
  pthread_setspecific(last_error, message);
}

const char *segalloc_last_error(void) {
  if (forked) {
    return "segalloc cannot be used after fork: start the process with exec, or load the library after the fork";
  }
  const char *message = pthread_getspecific(last_error);
  return message ? message : "";
}

extern char **environ;

char *environment_entry(size_t i) { return environ ? environ[i] : NULL; }

#define ENTER(call) (forked ? SEGALLOC_FORKED : (free_waiting(), call))

/* For a call that is made under the locks of a communicator's owner. A free can release a segment, whose subscriber may want
 * those locks, and it can be held up by the very stream that an abort is to free. */
#define ENTER_ONLY(call) (forked ? SEGALLOC_FORKED : call)

/* For a call whose result depends on the frees before it. If the wait runs out, it is made all the same. */
#define ENTER_AFTER_FREES(a, call) (forked ? SEGALLOC_FORKED : (await_frees(a), call))

/* For a call that no earlier free may follow. */
#define ENTER_ONLY_AFTER_FREES(a, call) (forked ? SEGALLOC_FORKED : await_frees(a) == SEGALLOC_BUSY ? SEGALLOC_BUSY : call)

segalloc_status segalloc_open(const char *backend, int ordinal, const char *settings, segalloc_allocator *out) {
  if (out) out->id = 0;
  return ENTER(goOpen((char *)backend, ordinal, (char *)settings, out));
}

segalloc_status segalloc_get_backend(segalloc_allocator a, const char **out) {
  if (out) *out = NULL;
  return ENTER(goGetBackend(a, (char **)out));
}

/* A late free could meet another allocator's block at the same address. */
segalloc_status segalloc_close(segalloc_allocator a) { return ENTER_ONLY_AFTER_FREES(a, goClose(a)); }

segalloc_status segalloc_configure(segalloc_allocator a, const char *settings) {
  return ENTER(goConfigure(a, (char *)settings));
}

segalloc_status segalloc_get_timeout(segalloc_allocator a, int64_t *milliseconds) {
  if (milliseconds) *milliseconds = 0;
  return ENTER(goGetTimeout(a, milliseconds));
}

segalloc_status segalloc_synchronize(segalloc_allocator a) { return ENTER(goSynchronize(a)); }

segalloc_status segalloc_set_limit(segalloc_allocator a, size_t bytes) { return ENTER(goSetLimit(a, bytes)); }

segalloc_status segalloc_allow_peer(segalloc_allocator a, int ordinal) { return ENTER(goAllowPeer(a, ordinal)); }

segalloc_status segalloc_stream_create(segalloc_allocator a, segalloc_stream *out) {
  uintptr_t stream = 0;
  segalloc_status status = ENTER(goStreamCreate(a, out ? &stream : NULL));
  if (out) *out = (segalloc_stream)stream;
  return status;
}

segalloc_status segalloc_stream_keep(segalloc_allocator a, segalloc_stream stream) {
  return ENTER(goStreamKeep(a, (uintptr_t)stream));
}

segalloc_status segalloc_stream_close(segalloc_allocator a, segalloc_stream stream) {
  return ENTER(goStreamClose(a, (uintptr_t)stream));
}

segalloc_status segalloc_stream_synchronize(segalloc_allocator a, segalloc_stream stream) {
  return ENTER(goStreamSynchronize(a, (uintptr_t)stream));
}

segalloc_status segalloc_host_launch(segalloc_allocator a, segalloc_stream stream, void (*kernel)(void *),
                                     void *argument) {
  return ENTER(goHostLaunch(a, (uintptr_t)stream, (uintptr_t)kernel, (uintptr_t)argument));
}

segalloc_status segalloc_alloc(segalloc_allocator a, size_t size, segalloc_stream stream, void **out) {
  return segalloc_pool_alloc(a, (segalloc_pool){0}, size, stream, out);
}

segalloc_status segalloc_pool_alloc(segalloc_allocator a, segalloc_pool pool, size_t size, segalloc_stream stream, void **out) {
  uintptr_t block = 0;
  segalloc_status status = forked ? SEGALLOC_FORKED : allocate(a, pool, size, (uintptr_t)stream, out ? &block : NULL);
  if (out) *out = (void *)block;
  return status;
}

segalloc_status segalloc_free(segalloc_allocator a, void *block) { return ENTER(goFree(a, (uintptr_t)block)); }

segalloc_status segalloc_free_on(segalloc_allocator a, void *block, segalloc_stream stream) {
  return ENTER(goFreeOn(a, (uintptr_t)block, (uintptr_t)stream));
}

segalloc_status segalloc_free_later(void *block) { return forked ? SEGALLOC_FORKED : free_later((uintptr_t)block); }

/* A block that grows may need the memory of the frees before it. */
segalloc_status segalloc_resize(segalloc_allocator a, void *block, size_t size, void **out) {
  uintptr_t resized = 0;
  segalloc_status status = ENTER_AFTER_FREES(a, goResize(a, (uintptr_t)block, size, out ? &resized : NULL));
  if (out) *out = status == SEGALLOC_OK ? (void *)resized : block;
  return status;
}

segalloc_status segalloc_lookup(segalloc_allocator a, const void *address, void **block, size_t *size) {
  uintptr_t start = 0;
  if (size) *size = 0;
  segalloc_status status = ENTER_AFTER_FREES(a, goLookup(a, (uintptr_t)address, block ? &start : NULL, size));
  if (block) *block = (void *)start;
  return status;
}

segalloc_status segalloc_record_stream(segalloc_allocator a, const void *address, segalloc_stream stream) {
  return ENTER(goRecordStream(a, (uintptr_t)address, (uintptr_t)stream));
}

segalloc_status segalloc_empty_cache(segalloc_allocator a) { return ENTER_AFTER_FREES(a, goEmptyCache(a)); }

/* Options that the caller does not know are zero. */
segalloc_status segalloc_pool_create(segalloc_allocator a, const segalloc_pool_options *options, size_t size, segalloc_pool *out) {
  segalloc_pool_options known = {0};
  if (options) memcpy(&known, options, size < sizeof known ? size : sizeof known);
  if (out) out->id = 0;
  return ENTER(goPoolCreate(a, options ? &known : NULL, (uintptr_t)known.argument, out));
}

/* The block that was at the address may still be on its way to being freed. */
segalloc_status segalloc_pool_alloc_at(segalloc_allocator a, segalloc_pool pool, void *address, size_t size, segalloc_stream stream) {
  return ENTER_AFTER_FREES(a, goPoolAllocAt(a, pool, (uintptr_t)address, size, (uintptr_t)stream));
}

segalloc_status segalloc_pool_close(segalloc_allocator a, segalloc_pool pool) { return ENTER_AFTER_FREES(a, goPoolClose(a, pool)); }

segalloc_status segalloc_find_segment(segalloc_allocator a, const void *address, void **start, size_t *size, segalloc_pool *pool) {
  uintptr_t found = 0;
  if (size) *size = 0;
  if (pool) pool->id = 0;
  segalloc_status status = ENTER_ONLY(goFindSegment(a, (uintptr_t)address, start ? &found : NULL, size, pool));
  if (start) *start = (void *)found;
  return status;
}

segalloc_status segalloc_share(segalloc_allocator a, const void *address, segalloc_shared *out) {
  if (out) memset(out, 0, sizeof *out);
  return ENTER(goShare(a, (uintptr_t)address, out));
}

segalloc_status segalloc_import(segalloc_allocator a, const char *text, void **out) {
  uintptr_t start = 0;
  segalloc_status status = ENTER(goImport(a, (char *)text, out ? &start : NULL));
  if (out) *out = (void *)start;
  return status;
}

segalloc_status segalloc_unimport(segalloc_allocator a, void *start) { return ENTER(goUnimport(a, (uintptr_t)start)); }

segalloc_status segalloc_get_stats(segalloc_allocator a, segalloc_stats *out, size_t size) {
  return ENTER_AFTER_FREES(a, goGetStats(a, out, size));
}

segalloc_status segalloc_reset_peak_stats(segalloc_allocator a) { return ENTER_AFTER_FREES(a, goResetPeakStats(a)); }

segalloc_status segalloc_reset_accumulated_stats(segalloc_allocator a) {
  return ENTER_AFTER_FREES(a, goResetAccumulatedStats(a));
}

segalloc_status segalloc_record_history(segalloc_allocator a, size_t events) {
  return ENTER(goRecordHistory(a, events));
}

segalloc_status segalloc_dump(const segalloc_allocator *allocators, size_t count, const char *path) {
  segalloc_allocator first = allocators && count ? allocators[0] : (segalloc_allocator){0};
  return ENTER_AFTER_FREES(first, goDump((segalloc_allocator *)allocators, count, (char *)path));
}

segalloc_status segalloc_visit(segalloc_allocator a, const segalloc_visitor *visitor) {
  return ENTER_AFTER_FREES(a, goVisit(a, (segalloc_visitor *)visitor));
}

segalloc_status segalloc_subscribe(segalloc_allocator a, void (*subscriber)(void *, const segalloc_event *), void *argument) {
  return ENTER(goSubscribe(a, (uintptr_t)subscriber, (uintptr_t)argument));
}

/* The frees before it must not get the stack of a later call. */
segalloc_status segalloc_record_stacks(segalloc_allocator a, const segalloc_stack_source *source) {
  return ENTER_AFTER_FREES(a, goRecordStacks(a, (segalloc_stack_source *)source));
}

segalloc_status segalloc_capture_begin(segalloc_allocator a, segalloc_stream stream, const segalloc_graph *share,
                                       segalloc_graph *out) {
  segalloc_graph graph = {0}; /* out may be share */
  segalloc_status status =
      ENTER_AFTER_FREES(a, goCaptureBegin(a, (uintptr_t)stream, (segalloc_graph *)share, out ? &graph : NULL));
  if (out) *out = graph;
  return status;
}

segalloc_status segalloc_capture_begin_in(segalloc_allocator a, segalloc_stream stream, segalloc_pool pool, segalloc_graph *out) {
  if (out) out->id = 0;
  return ENTER_AFTER_FREES(a, goCaptureBeginIn(a, (uintptr_t)stream, pool, out));
}

segalloc_status segalloc_capture_include(segalloc_allocator a, segalloc_graph graph, segalloc_stream stream) {
  return ENTER(goCaptureInclude(a, graph, (uintptr_t)stream));
}

/* The graph keeps only the blocks that are freed before this. */
segalloc_status segalloc_capture_end(segalloc_allocator a, segalloc_graph graph) {
  return ENTER_ONLY_AFTER_FREES(a, goCaptureEnd(a, graph));
}

segalloc_status segalloc_graph_close(segalloc_allocator a, segalloc_graph graph) {
  return ENTER_AFTER_FREES(a, goGraphClose(a, graph));
}

segalloc_status segalloc_nccl_attach(segalloc_allocator a, segalloc_comm comm, unsigned flags) {
  return ENTER_ONLY(goNCCLAttach(a, (uintptr_t)comm, flags));
}

segalloc_status segalloc_nccl_add_pool(segalloc_allocator a, segalloc_comm comm, segalloc_pool pool) {
  return ENTER_ONLY(goNCCLAddPool(a, (uintptr_t)comm, pool));
}

segalloc_status segalloc_nccl_remove_pool(segalloc_allocator a, segalloc_comm comm, segalloc_pool pool, int milliseconds) {
  return ENTER_ONLY(goNCCLRemovePool(a, (uintptr_t)comm, pool, milliseconds));
}

segalloc_status segalloc_nccl_get_async_error(segalloc_comm comm, int *out) {
  if (out) *out = 0;
  return ENTER_ONLY(goNCCLGetAsyncError((uintptr_t)comm, out));
}

segalloc_status segalloc_nccl_lock(segalloc_allocator a, segalloc_comm comm) {
  return ENTER_ONLY(goNCCLLock(a, (uintptr_t)comm));
}

segalloc_status segalloc_nccl_use(segalloc_allocator a, segalloc_comm comm, const void *address,
                                  segalloc_stream stream) {
  return ENTER_ONLY(goNCCLUse(a, (uintptr_t)comm, (uintptr_t)address, (uintptr_t)stream));
}

segalloc_status segalloc_nccl_unlock(segalloc_allocator a, segalloc_comm comm) {
  return ENTER_ONLY(goNCCLUnlock(a, (uintptr_t)comm));
}

segalloc_status segalloc_nccl_detach(segalloc_allocator a, segalloc_comm comm) {
  return ENTER_ONLY(goNCCLDetach(a, (uintptr_t)comm));
}

segalloc_status segalloc_nccl_abort(segalloc_allocator a, segalloc_comm comm) {
  return ENTER_ONLY(goNCCLAbort(a, (uintptr_t)comm));
}

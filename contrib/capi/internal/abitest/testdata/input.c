/* Bad input gets an error, and loses nothing. */
#include <limits.h>

#include "check.h"

static void refuses_every_call(segalloc_allocator a) {
  void *block = &a;
  segalloc_stream stream = (void *)&a;
  segalloc_graph graph = {1};
  segalloc_pool pool = {1};
  segalloc_stats stats;
  const char *name = "";
#define CALL(call) FAILS(call, INVALID, "is not open")
#include "calls.h"
  CHECK(!block && !stream && !graph.id && !pool.id && !name);
}

static void opening(void) {
  segalloc_allocator a = {1};
  FAILS(segalloc_open(NULL, 0, NULL, &a), INVALID, "no back end");
  EQUAL(a.id, 0);
  FAILS(segalloc_open("tpu", 0, NULL, &a), INVALID, "tpu");
  FAILS(segalloc_open("host", -1, NULL, &a), INVALID, "negative");
  FAILS(segalloc_open("host", 0, "polcy:tight", &a), INVALID, "polcy");
  FAILS(segalloc_open("host", 0, "history:-1", &a), INVALID, "history");
  FAILS(segalloc_open("host", 0, NULL, NULL), INVALID, "out is NULL");
  segalloc_status status = segalloc_open("cuda", INT_MAX, NULL, &a);
  if (status != SEGALLOC_INVALID) FAILS(status, UNAVAILABLE, "CUDA is not available");

  OK(segalloc_open("host", INT_MAX, "history:10", &a));
  take(a, 1, NULL);
  FAILS(segalloc_dump(&a, 1, "never.pickle"), INVALID, "ordinal");
  OK(segalloc_close(a));
  refuses_every_call(a);
  refuses_every_call((segalloc_allocator){0});
  refuses_every_call((segalloc_allocator){UINT64_MAX});
}

static void pools(segalloc_allocator a, segalloc_allocator other, segalloc_stream stream, char *block, char *freed) {
  segalloc_pool pool = {1}, standard = {0}, foreign = new_pool(other, (segalloc_pool_options){0});
  segalloc_pool_options good = {0}, policy = {.policy = "fat"}, flags = {.flags = 4}, half = {.unmap = free};
  segalloc_graph graph;
  segalloc_comm comm = (void *)&graph;
  void *out;
  size_t size;
  FAILS(segalloc_pool_create(a, NULL, sizeof good, &pool), INVALID, "is NULL");
  FAILS(segalloc_pool_create(a, &good, sizeof good, NULL), INVALID, "is NULL");
  FAILS(segalloc_pool_create(a, &policy, sizeof good, &pool), INVALID, "fat");
  FAILS(segalloc_pool_create(a, &flags, sizeof good, &pool), INVALID, "unknown flags");
  FAILS(segalloc_pool_create(a, &half, sizeof good, &pool), INVALID, "map and unmap");
  EQUAL(pool.id, 0);

  FAILS(segalloc_pool_alloc(a, foreign, 1, NULL, &out), INVALID, "not open on this allocator");
  FAILS(segalloc_pool_alloc_at(a, foreign, freed, 1, stream), INVALID, "not open on this allocator");
  FAILS(segalloc_pool_close(a, foreign), INVALID, "not open on this allocator");
  FAILS(segalloc_capture_begin_in(a, stream, foreign, &graph), INVALID, "not open on this allocator");
  FAILS(segalloc_nccl_add_pool(a, comm, foreign), INVALID, "not open on this allocator");
  FAILS(segalloc_nccl_remove_pool(a, comm, foreign, 1), INVALID, "not open on this allocator");
  FAILS(segalloc_pool_close(a, standard), INVALID, "the default one");
  FAILS(segalloc_capture_begin_in(a, stream, standard, &graph), INVALID, "cannot hold a graph");
  FAILS(segalloc_capture_begin_in(a, stream, standard, NULL), INVALID, "out is NULL");

  void *addresses[] = {NULL, block, freed + 1, (void *)(UINTPTR_MAX - 511)};
  for (size_t i = 0; i < COUNT(addresses); i++) FAILS(segalloc_pool_alloc_at(a, standard, addresses[i], 1000, stream), INVALID, "no free block");
  size_t sizes[] = {0, 2 * MiB, SIZE_MAX};
  for (size_t i = 0; i < COUNT(sizes); i++) FAILS(segalloc_pool_alloc_at(a, standard, freed, sizes[i], stream), INVALID, "no free block");
  FAILS(segalloc_pool_alloc_at(a, standard, freed, 1000, NULL), INVALID, "for this stream");

  FAILS(segalloc_find_segment(a, block, NULL, &size, &pool), INVALID, "is NULL");
  FAILS(segalloc_find_segment(a, block, &out, NULL, &pool), INVALID, "is NULL");
  FAILS(segalloc_find_segment(a, block, &out, &size, NULL), INVALID, "is NULL");
}

int main(void) {
  CHECK(strcmp(segalloc_last_error(), "") == 0);
  opening();

  segalloc_allocator a = open_on("host", NULL), other = open_on("sim", NULL);
  segalloc_stream stream = new_stream(a), nowhere = (void *)(uintptr_t)0x777;
  char *block = take(a, 1000, stream), *freed = take(a, 1000, stream);
  memset(block, 5, 1000);
  OK(segalloc_free(a, freed));
  segalloc_stats before = stats_of(a), stats;
  segalloc_graph graph, unknown = {a.id};
  void *out;

  FAILS(segalloc_get_backend(a, NULL), INVALID, "out is NULL");
  FAILS(segalloc_configure(a, NULL), INVALID, "settings is NULL");
  FAILS(segalloc_configure(a, "limit:1KiB,policy:torch"), INVALID, "fixed");
  FAILS(segalloc_allow_peer(a, 1), INVALID, "not a GPU");

  FAILS(segalloc_stream_create(a, NULL), INVALID, "out is NULL");
  FAILS(segalloc_stream_close(a, nowhere), INVALID, "stream 0x777");
  FAILS(segalloc_stream_synchronize(a, nowhere), INVALID, "stream 0x777");
  FAILS(segalloc_host_launch(a, nowhere, free, NULL), INVALID, "stream 0x777");
  FAILS(segalloc_host_launch(a, stream, NULL, NULL), INVALID, "kernel is NULL");
  FAILS(segalloc_host_launch(other, NULL, free, NULL), INVALID, "does not run host functions");

  FAILS(segalloc_alloc(a, 1, NULL, NULL), INVALID, "out is NULL");
  FAILS(segalloc_alloc(a, 1, nowhere, &out), INVALID, "stream 0x777");
  FAILS(segalloc_alloc(a, SIZE_MAX, NULL, &out), OUT_OF_MEMORY, "cannot allocate");
  FAILS(segalloc_alloc(a, SIZE_MAX / 2 + 1, NULL, &out), OUT_OF_MEMORY, "cannot allocate");
  FAILS(segalloc_alloc(other, (size_t)1 << 59, NULL, &out), OUT_OF_MEMORY, "cannot allocate");
  FAILS(segalloc_free(a, freed), INVALID, "no live block");
  FAILS(segalloc_free(a, block + 1), INVALID, "no live block");
  FAILS(segalloc_free(a, &out), INVALID, "no live block");
  FAILS(segalloc_free(a, (void *)1), INVALID, "no live block");
  FAILS(segalloc_free(other, block), INVALID, "no live block");
  FAILS(segalloc_record_stream(a, freed, NULL), INVALID, "no live block");
  FAILS(segalloc_record_stream(a, block + 1000, NULL), INVALID, "no live block");
  FAILS(segalloc_record_stream(a, (void *)UINTPTR_MAX, NULL), INVALID, "no live block");
  FAILS(segalloc_record_stream(a, block, nowhere), INVALID, "stream 0x777");

  pools(a, other, stream, block, freed);
  FAILS(segalloc_get_timeout(a, NULL), INVALID, "milliseconds is NULL");
  FAILS(segalloc_share(a, block, NULL), INVALID, "out is NULL");
  FAILS(segalloc_share(a, freed, &(segalloc_shared){0}), INVALID, "no live block");
  FAILS(segalloc_share(a, block, &(segalloc_shared){0}), FAILED, "unsupported"); /* only a GPU shares */
  FAILS(segalloc_import(a, NULL, &out), INVALID, "is NULL");
  FAILS(segalloc_import(a, "", NULL), INVALID, "is NULL");
  FAILS(segalloc_import(a, "not a handle", &out), INVALID, "handle");
  FAILS(segalloc_unimport(a, block), INVALID, "no import");
  FAILS(segalloc_visit(a, NULL), INVALID, "visitor is NULL");
  FAILS(segalloc_subscribe(a, NULL, NULL), INVALID, "subscriber is NULL");
  FAILS(segalloc_record_stacks(a, &(segalloc_stack_source){0}), INVALID, "a function of the source");

  FAILS(segalloc_get_stats(a, NULL, sizeof stats), INVALID, "out is NULL");
  size_t sizes[] = {0, sizeof &stats, sizeof stats - 1, SIZE_MAX - 7};
  for (size_t i = 0; i < COUNT(sizes); i++) FAILS(segalloc_get_stats(a, &stats, sizes[i]), INVALID, "not the size");
  segalloc_allocator twice[] = {a, a};
  FAILS(segalloc_dump(NULL, 1, "never.json"), INVALID, "allocators is NULL");
  FAILS(segalloc_dump(&a, 0, "never.json"), INVALID, "no device");
  FAILS(segalloc_dump(&a, SIZE_MAX, "never.json"), INVALID, "allocators");
  FAILS(segalloc_dump(twice, 2, "never.json"), INVALID, "device 0 twice");
  FAILS(segalloc_dump(&a, 1, NULL), INVALID, "path is NULL");
  FAILS(segalloc_dump(&a, 1, ""), INVALID, "path is empty");
  OK(segalloc_dump(&a, 1, "new/file"));
  FAILS(segalloc_dump(&a, 1, "new/file/never.json"), FAILED, "not a directory");
  CHECK(access("never.json", F_OK) != 0 && access("never.pickle", F_OK) != 0);

  FAILS(segalloc_capture_begin(a, stream, NULL, NULL), INVALID, "out is NULL");
  FAILS(segalloc_capture_begin(a, NULL, NULL, &graph), INVALID, "default stream");
  FAILS(segalloc_capture_begin(a, nowhere, NULL, &graph), INVALID, "stream 0x777");
  FAILS(segalloc_capture_begin(a, stream, &unknown, &graph), INVALID, "not open on this allocator");
  FAILS(segalloc_capture_include(a, unknown, stream), INVALID, "not open on this allocator");
  FAILS(segalloc_capture_end(a, unknown), INVALID, "not open on this allocator");
  FAILS(segalloc_graph_close(a, unknown), INVALID, "not open on this allocator");

  segalloc_comm comm = (void *)&out;
  FAILS(segalloc_nccl_attach(a, NULL, 0), INVALID, "NULL");
  FAILS(segalloc_nccl_attach(a, comm, 6), INVALID, "unknown flags, or both: 0x6");
  FAILS(segalloc_nccl_attach(a, comm, SEGALLOC_ATTACH_DESPITE_NVLS | SEGALLOC_ATTACH_NO_POOLS), INVALID, "or both: 0x3");
  FAILS(segalloc_nccl_attach(a, comm, SEGALLOC_ATTACH_NO_POOLS), INVALID, "not a GPU");
  FAILS(segalloc_nccl_add_pool(a, comm, (segalloc_pool){0}), INVALID, "not attached");
  FAILS(segalloc_nccl_remove_pool(a, comm, (segalloc_pool){0}, 1), INVALID, "not attached");
  FAILS(segalloc_nccl_get_async_error(NULL, &(int){0}), INVALID, "communicator is NULL");
  FAILS(segalloc_nccl_get_async_error(NULL, NULL), INVALID, "out is NULL");
  FAILS(segalloc_nccl_attach(a, comm, SEGALLOC_ATTACH_DESPITE_NVLS), INVALID, "not a GPU");
  FAILS(segalloc_nccl_lock(a, comm), INVALID, "not attached");
  FAILS(segalloc_nccl_use(a, comm, block, stream), INVALID, "not attached");
  FAILS(segalloc_nccl_unlock(a, comm), INVALID, "not attached");
  FAILS(segalloc_nccl_detach(a, comm), INVALID, "not attached");
  FAILS(segalloc_nccl_abort(a, comm), INVALID, "not attached");

  stats = stats_of(a);
  CHECK(memcmp(&before, &stats, sizeof stats) == 0 && all_are(block, 1000, 5));
  OK(segalloc_set_limit(a, SIZE_MAX));
  OK(segalloc_record_history(a, SIZE_MAX));
  take(a, 64 * MiB, stream);
  OK(segalloc_free(a, block));
  OK(segalloc_close(a));
  OK(segalloc_close(other));
  return 0;
}

/* Pools: their options, their sources, their graphs, and their end. */
#include <stddef.h>

#include "check.h"

static segalloc_pool pool_at(segalloc_allocator a, const void *address) {
  void *start;
  size_t size;
  segalloc_pool pool;
  OK(segalloc_find_segment(a, address, &start, &size, &pool));
  CHECK(start && (uintptr_t)address - (uintptr_t)start < size);
  return pool;
}

static int has_segment_at(segalloc_allocator a, const void *address) {
  void *start;
  size_t size = 1;
  segalloc_pool pool = {1};
  OK(segalloc_find_segment(a, address, &start, &size, &pool));
  CHECK(start || (!size && !pool.id));
  return start != NULL;
}

static void life(const char *backend) {
  segalloc_allocator a = open_on(backend, NULL);
  segalloc_pool pool = new_pool(a, (segalloc_pool_options){.name = "p", .policy = "torch"});
  char *live = take_from(a, pool, 1000, NULL), *idle = take_from(a, pool, 2 * MiB, NULL);
  EQUAL(stats_of(a).reserved_bytes.all.current, 22 * MiB); /* as in PyTorch */
  EQUAL(pool_at(a, live + 5000).id, pool.id);
  EQUAL(pool_at(a, take(a, 1000, NULL)).id, 0);

  OK(segalloc_free_later(idle));
  OK(segalloc_pool_alloc_at(a, pool, idle, 2 * MiB, NULL));
  OK(segalloc_free_later(idle));
  OK(segalloc_pool_close(a, pool));
  CHECK(!has_segment_at(a, idle));
  EQUAL(pool_at(a, live).id, 0);
  void *out;
  FAILS(segalloc_pool_alloc(a, pool, 1, NULL, &out), INVALID, "not open");
  FAILS(segalloc_pool_close(a, pool), INVALID, "not open");
  CHECK(new_pool(a, (segalloc_pool_options){.name = "p"}).id != pool.id);
  EQUAL(pool_at(a, live).id, 0);
  OK(segalloc_free(a, live));
  OK(segalloc_empty_cache(a));
  CHECK(!has_segment_at(a, live));
  OK(segalloc_close(a));
}

static void flags(const char *backend) {
  segalloc_allocator a = open_on(backend, "limit:6MiB");
  segalloc_pool_options options = {.flags = SEGALLOC_POOL_NO_SPLIT};
  segalloc_pool unsplit = new_pool(a, options), lent = new_pool(a, (segalloc_pool_options){.flags = SEGALLOC_POOL_USE_ON_OOM}), older;
  take_from(a, unsplit, 1, NULL);
  take_from(a, unsplit, 1, NULL);
  take_from(a, lent, 1, NULL);
  EQUAL(stats_of(a).reserved_bytes.all.current, 6 * MiB);
  EQUAL(pool_at(a, take(a, 1, NULL)).id, lent.id);

  OK(segalloc_set_limit(a, 8 * MiB));
  OK(segalloc_pool_create(a, &options, offsetof(segalloc_pool_options, flags), &older)); /* a caller that knows no flags */
  char *first = take_from(a, older, 1, NULL);
  CHECK(take_from(a, older, 1, NULL) == first + 512);
  OK(segalloc_close(a));
}

static int segments, misaligned;

static void *map(void *argument, size_t size) {
  void *segment = NULL;
  if (size > *(size_t *)argument) return NULL;
  EQUAL(posix_memalign(&segment, 512, size + 16), 0);
  segments++;
  return (char *)segment + misaligned;
}

static void unmap(void *segment) {
  segments--;
  free((char *)segment - misaligned);
}

static void source(const char *settings) {
  segalloc_allocator a = open_on("host", settings);
  size_t largest = 32 * MiB;
  segalloc_pool pool = new_pool(a, (segalloc_pool_options){.map = map, .unmap = unmap, .argument = &largest});
  void *out;
  FAILS(segalloc_pool_alloc(a, pool, 64 * MiB, NULL, &out), OUT_OF_MEMORY, "cannot allocate");
  misaligned = 16;
  FAILS(segalloc_pool_alloc(a, pool, 1, NULL, &out), INVALID, "not a multiple of 512");
  misaligned = 0;
  EQUAL(segments, 0);

  char *block = take_from(a, pool, 3 * MiB, NULL);
  memset(block, 5, 3 * MiB);
  OK(segalloc_free(a, take_from(a, pool, 1, NULL)));
  EQUAL(segments, 2);
  OK(segalloc_pool_close(a, pool));
  EQUAL(segments, 1);
  CHECK(all_are(block, 3 * MiB, 5));
  OK(segalloc_free(a, block));
  OK(segalloc_close(a));
  EQUAL(segments, 0);
}

static void graphs(const char *backend) {
  segalloc_allocator a = open_on(backend, NULL);
  segalloc_pool pool = new_pool(a, (segalloc_pool_options){0});
  segalloc_stream stream = new_stream(a);
  segalloc_graph graph;
  OK(segalloc_capture_begin_in(a, stream, pool, &graph));
  char *output = take(a, 1000, stream);
  EQUAL(pool_at(a, output).id, pool.id);
  FAILS(segalloc_synchronize(a), INVALID, "cannot wait for the device");
  OK(segalloc_capture_end(a, graph));
  OK(segalloc_synchronize(a));

  OK(segalloc_free(a, output));
  OK(segalloc_pool_alloc_at(a, pool, output, 1000, stream));
  FAILS(segalloc_pool_alloc_at(a, pool, output, 1000, stream), INVALID, "no free block");
  OK(segalloc_free(a, take_from(a, pool, 1000, stream)));
  OK(segalloc_free(a, output));
  OK(segalloc_pool_close(a, pool));
  CHECK(has_segment_at(a, output));
  OK(segalloc_graph_close(a, graph));
  OK(segalloc_empty_cache(a));
  CHECK(!has_segment_at(a, output));
  OK(segalloc_close(a));
}

static void waits(void) {
  segalloc_allocator a = open_on("host", "timeout_ms:50");
  int64_t timeout;
  OK(segalloc_get_timeout(a, &timeout));
  EQUAL(timeout, 50);
  sem_t gate;
  EQUAL(sem_init(&gate, 0, 0), 0);
  segalloc_stream stream = new_stream(a);
  char *block = take(a, 1000, NULL);
  OK(segalloc_host_launch(a, stream, wait_at, &gate));
  OK(segalloc_record_stream(a, block, stream));
  OK(segalloc_free(a, block));
  FAILS(segalloc_synchronize(a), BUSY, "stream");
  FAILS(segalloc_pool_alloc_at(a, (segalloc_pool){0}, block, 1000, NULL), BUSY, "waiting for the block");
  sem_post(&gate);
  segalloc_status status;
  while ((status = segalloc_synchronize(a)) == SEGALLOC_BUSY) continue;
  OK(status);
  OK(segalloc_pool_alloc_at(a, (segalloc_pool){0}, block, 1000, NULL));
  while ((status = segalloc_close(a)) == SEGALLOC_BUSY) continue;
  OK(status);
}

int main(void) {
  const char *backends[] = {"host", "sim"};
  for (size_t i = 0; i < COUNT(backends); i++) {
    life(backends[i]);
    flags(backends[i]);
    graphs(backends[i]);
  }
  source(NULL);
  source("debug:True");
  waits();
  return 0;
}

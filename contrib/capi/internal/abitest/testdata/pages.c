/* Blocks that span pages, and blocks that change their size. */
#include "check.h"

/* The one idle segment is too small for the second request, so the pool turns to pages. */
static char *take_pages(segalloc_allocator a, size_t size) {
  OK(segalloc_free(a, take(a, 4 * MiB, NULL)));
  int64_t maps = stats_of(a).num_device_alloc;
  char *block = take(a, size, NULL);
  CHECK(stats_of(a).num_device_alloc > maps + 1);
  return block;
}

static void a_block_that_spans_is_like_any_other(void) {
  segalloc_allocator a = open_on("host", NULL);
  const size_t size = 70 * MiB;
  char *block = take_pages(a, size);
  memset(block, 5, size);
  CHECK(all_are(block, size, 5));
  for (size_t offset = MiB - 1; offset < size; offset += MiB) {
    void *found;
    size_t found_size;
    OK(segalloc_lookup(a, block + offset, &found, &found_size));
    CHECK(found == block && found_size == size);
  }
  EQUAL(stats_of(a).allocation.all.current, 1);
  EQUAL(stats_of(a).requested_bytes.all.current, size);

  segalloc_stream side = new_stream(a);
  sem_t gate;
  sem_init(&gate, 0, 0);
  OK(segalloc_host_launch(a, side, wait_at, &gate));
  OK(segalloc_record_stream(a, block + size - 1, side));
  OK(segalloc_free(a, block));
  EQUAL(stats_of(a).active.all.current, 1);
  sem_post(&gate);
  OK(segalloc_stream_synchronize(a, side));
  OK(segalloc_empty_cache(a));
  EQUAL(stats_of(a).reserved_bytes.all.current, 0);
  OK(segalloc_close(a));
}

static void *resize(segalloc_allocator a, void *block, size_t size) {
  OK(segalloc_resize(a, block, size, &block));
  OK(segalloc_stream_synchronize(a, NULL));
  return block;
}

static void resizing_keeps_the_contents(const char *settings) {
  segalloc_allocator a = open_on("host", settings);
  size_t sizes[] = {1000, 3 * MiB, 40 * MiB, 5 * MiB, 100}, old_size = 500;
  void *block = memset(take(a, old_size, NULL), 0, old_size);
  for (size_t i = 0; i < COUNT(sizes); old_size = sizes[i++]) {
    block = resize(a, block, sizes[i]);
    CHECK(all_are(block, sizes[i] < old_size ? sizes[i] : old_size, (int)i));
    memset(block, (int)i + 1, sizes[i]);
    EQUAL(stats_of(a).requested_bytes.all.current, sizes[i]);
  }
  OK(segalloc_free(a, block));
  EQUAL(stats_of(a).allocation.all.current, 0);
  OK(segalloc_close(a));
}

static void a_block_grows_to_nearly_the_whole_limit(void) {
  segalloc_allocator a = open_on("sim", "limit:1GiB");
  void *block = take(a, 20 * MiB, NULL);
  for (size_t size = 40 * MiB; size <= 980 * MiB; size += 20 * MiB) block = resize(a, block, size);
  OK(segalloc_close(a));
}

static void a_failed_resize_leaves_the_block(void) {
  segalloc_allocator a = open_on("host", "limit:32MiB");
  char *block = memset(take(a, 4 * MiB, NULL), 9, 4 * MiB);
  void *out = NULL;
  FAILS(segalloc_resize(a, block, 64 * MiB, &out), OUT_OF_MEMORY, "limit of 32 MiB");
  CHECK(out == block); /* so a caller may pass its only copy of the address as out */
  FAILS(segalloc_resize(a, block, SIZE_MAX, &out), OUT_OF_MEMORY, "");
  FAILS(segalloc_resize(a, block, 0, &out), INVALID, "zero bytes");
  FAILS(segalloc_resize(a, block, MiB, NULL), INVALID, "out is NULL");
  FAILS(segalloc_resize(a, block + 1, MiB, &out), INVALID, "no live block starts");
  FAILS(segalloc_resize(a, NULL, MiB, &out), INVALID, "no live block starts");
  CHECK(all_are(block, 4 * MiB, 9));
  OK(segalloc_free_later(block));
  FAILS(segalloc_resize(a, block, MiB, &out), INVALID, "no live block starts");
  OK(segalloc_close(a));
}

int main(void) {
  a_block_that_spans_is_like_any_other();
  resizing_keeps_the_contents("");
  resizing_keeps_the_contents("pages:False");
  a_block_grows_to_nearly_the_whole_limit();
  a_failed_resize_leaves_the_block();
  return 0;
}

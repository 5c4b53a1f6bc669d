/* A Go panic becomes a status. It needs a library built with the tag sabotage. */
#include "check.h"

segalloc_status segalloc_sabotage(segalloc_allocator allocator);

static void *meet_panics(void *unused) {
  segalloc_allocator a = open_on("host", NULL), sound = open_on("host", NULL);
  void *block = take(a, 1, NULL), *late = take(a, 1, NULL), *after = take(sound, 1, NULL);
  segalloc_stats stats;
  OK(segalloc_sabotage(a));
  FAILS(segalloc_free(a, block), INTERNAL, "nil pointer dereference");
  FAILS(segalloc_alloc(a, 1, NULL, &block), INTERNAL, "session.(*Session).Pool");
  CHECK(block == NULL);
  FAILS(segalloc_get_stats(a, &stats, sizeof stats), INTERNAL, "internal error");
  FAILS(segalloc_dump(&a, 1, "never.json"), INTERNAL, "internal error");
  FAILS(segalloc_nccl_attach(a, (void *)&stats, 0), INTERNAL, "internal error");
  FAILS(segalloc_close(a), INTERNAL, "internal error");
  OK(segalloc_free_later(late));
  OK(segalloc_free_later(after));
  OK(segalloc_free(sound, take(sound, 1, NULL)));
  EQUAL(stats_of(sound).allocation.all.current, 0);
  FAILS(segalloc_free_later(NULL), INTERNAL, "nil pointer dereference");
  OK(segalloc_close(sound));
  return unused;
}

int main(void) {
  meet_panics(NULL);
  pthread_join(spawn(meet_panics, NULL), NULL);
  return 0;
}

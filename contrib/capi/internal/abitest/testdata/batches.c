/* One thread has taken the frees that wait, and is held up in one of them. */
#include "check.h"

static segalloc_allocator slow;
static sem_t gate;
static pthread_t taker, opener;

static void *take_batch(void *unused) {
  OK(segalloc_free(slow, NULL));
  return unused;
}

static void *open_gate(void *unused) {
  usleep(50000);
  sem_post(&gate);
  return unused;
}

/* In debug mode, a free waits for the block's stream. */
static void free_behind_gate(void *block) {
  slow = open_on("host", "debug:True,patience_ms:20000");
  segalloc_stream stream = new_stream(slow);
  void *first = take(slow, 1, stream);
  sem_init(&gate, 0, 0);
  OK(segalloc_host_launch(slow, stream, wait_at, &gate));
  OK(segalloc_free_later(&gate));
  OK(segalloc_free_later(first));
  OK(segalloc_free_later(block));
}

/* It returns once the taker has the batch, which the failure of a bad free shows. */
static void give_to_taker(void *block) {
  free_behind_gate(block);
  taker = spawn(take_batch, NULL);
  for (int i = 1; segalloc_free_later(NULL) == SEGALLOC_OK; i++) usleep(i * i * 100);
}

static void hand_over(void *block) {
  give_to_taker(block);
  opener = spawn(open_gate, NULL);
}

static void finish(void) {
  pthread_join(taker, NULL);
  pthread_join(opener, NULL);
  OK(segalloc_close(slow));
  OK(segalloc_free_later(NULL));
}

static void memory_does_not_run_out(void) {
  segalloc_allocator a = open_on("host", "limit:32MiB");
  hand_over(take(a, 32 * MiB, NULL));
  take(a, 32 * MiB, NULL);
  finish();
  void *block;
  int64_t before = stats_of(a).num_ooms;
  FAILS(segalloc_alloc(a, 32 * MiB, NULL, &block), OUT_OF_MEMORY, "");
  EQUAL(stats_of(a).num_ooms, before + 1);
  OK(segalloc_close(a));
}

static void the_block_counts_as_freed(void) {
  segalloc_allocator a = open_on("host", NULL);
  hand_over(take(a, 1000, NULL));
  EQUAL(stats_of(a).allocation.all.current, 0);
  finish();
  hand_over(take(a, 1000, NULL));
  OK(segalloc_empty_cache(a));
  finish();
  EQUAL(stats_of(a).reserved_bytes.all.current, 0);
  OK(segalloc_close(a));
}

static void a_graph_keeps_what_its_capture_freed(void) {
  segalloc_allocator a = open_on("host", NULL);
  segalloc_stream stream = new_stream(a);
  segalloc_graph graph;
  void *block = take(a, 1000, stream);
  OK(segalloc_capture_begin(a, stream, NULL, &graph));
  hand_over(block);
  OK(segalloc_capture_end(a, graph));
  finish();
  CHECK(take(a, 1000, stream) != block);
  OK(segalloc_close(a));
}

static void close_finds_no_leak(void) {
  segalloc_allocator a = open_on("host", "debug:True");
  hand_over(take(a, 1000, NULL));
  OK(segalloc_close(a));
  finish();
}

static void abort_frees_nothing(void) {
  segalloc_allocator a = open_on("host", NULL);
  free_behind_gate(NULL);
  alarm(10);
  FAILS(segalloc_nccl_abort(a, (void *)&gate), INVALID, "");
  alarm(0);
  sem_post(&gate);
  OK(segalloc_close(slow));
  FAILS(segalloc_free_later(NULL), INVALID, "no live block");
  OK(segalloc_close(a));
}

static void the_wait_is_bounded(void) {
  segalloc_allocator a = open_on("host", "timeout_ms:200");
  give_to_taker(take(a, 1000, NULL));
  FAILS(segalloc_close(a), BUSY, "another thread");
  EQUAL(stats_of(a).allocation.all.current, 1);
  opener = spawn(open_gate, NULL);
  finish();
  EQUAL(stats_of(a).allocation.all.current, 0);
  OK(segalloc_close(a));
}

int main(void) {
  memory_does_not_run_out();
  the_block_counts_as_freed();
  a_graph_keeps_what_its_capture_freed();
  close_finds_no_leak();
  abort_frees_nothing();
  the_wait_is_bounded();
  return 0;
}

/* A visitor sees the segments, the blocks and the history, and a subscriber sees segments come and go. */
#include "check.h"

typedef struct seen {
  segalloc_segment segments[8];
  segalloc_block blocks[16];
  segalloc_event events[32];
  size_t segment_count, block_count, event_count;
} seen;

static void on_segment(void *argument, const segalloc_segment *segment) {
  seen *s = argument;
  CHECK(s->segment_count < COUNT(s->segments) && !s->event_count);
  s->segments[s->segment_count++] = *segment;
}

static void on_block(void *argument, const segalloc_block *block) {
  seen *s = argument;
  CHECK(s->block_count < COUNT(s->blocks) && s->segment_count);
  const segalloc_segment *in = &s->segments[s->segment_count - 1];
  CHECK(in->address <= block->address && block->address + block->size <= in->address + in->size);
  s->blocks[s->block_count++] = *block;
}

static void on_event(void *argument, const segalloc_event *event) {
  seen *s = argument;
  CHECK(s->event_count < COUNT(s->events));
  s->events[s->event_count++] = *event;
}

static seen visit(segalloc_allocator a, int with_events) {
  seen s = {0};
  OK(segalloc_visit(a, &(segalloc_visitor){on_segment, on_block, with_events ? on_event : NULL, &s}));
  return s;
}

static void blocks_and_history(void) {
  segalloc_allocator a;
  OK(segalloc_open("host", 3, "history:100,limit:2MiB", &a));
  segalloc_pool pool = new_pool(a, (segalloc_pool_options){.shown_as = {7, 9}});
  segalloc_stream stream = new_stream(a);
  sem_t gate;
  EQUAL(sem_init(&gate, 0, 0), 0);
  char *live = take_from(a, pool, 1000, stream), *pending = take_from(a, pool, 1, stream);
  void *out;
  FAILS(segalloc_pool_alloc(a, pool, 4 * MiB, stream, &out), OUT_OF_MEMORY, "cannot allocate");
  OK(segalloc_host_launch(a, NULL, wait_at, &gate));
  OK(segalloc_record_stream(a, pending, NULL));
  OK(segalloc_free_later(pending));

  OK(segalloc_visit(a, &(segalloc_visitor){0}));
  EQUAL(visit(a, 0).block_count, 3);
  seen s = visit(a, 1);
  EQUAL(s.segment_count, 1);
  segalloc_segment *segment = s.segments;
  CHECK(segment->id == 1 && segment->address == (uintptr_t)live && segment->size == 2 * MiB && segment->stream == (uintptr_t)stream);
  CHECK(segment->pool.id == pool.id && segment->pool_id[0] == 7 && segment->pool_id[1] == 9);
  CHECK(segment->is_small && !segment->is_pages && !segment->stack);
  EQUAL(s.block_count, 3);
  CHECK(s.blocks[0].state == SEGALLOC_ALLOCATED && s.blocks[0].size == 1024 && s.blocks[0].requested == 1000);
  CHECK(s.blocks[1].state == SEGALLOC_PENDING_FREE && s.blocks[1].address == (uintptr_t)pending);
  CHECK(s.blocks[2].state == SEGALLOC_INACTIVE && s.blocks[2].size == 2 * MiB - 1536);

  segalloc_action want[] = {SEGALLOC_SEGMENT_ALLOC, SEGALLOC_ALLOC, SEGALLOC_ALLOC, SEGALLOC_OOM, SEGALLOC_FREE_REQUESTED};
  EQUAL(s.event_count, COUNT(want)); /* only a visit with events is one itself */
  for (size_t i = 0; i < COUNT(want); i++) {
    segalloc_event *e = &s.events[i];
    EQUAL(e->action, want[i]);
    CHECK(e->ordinal == 3 && e->stream == (uintptr_t)stream && e->pool_id[0] == 7 && e->pool_id[1] == 9 && e->unix_microseconds > 0);
  }
  CHECK(s.events[1].address == (uintptr_t)live && s.events[1].size == 1000 && s.events[3].device_free > 0);
  EQUAL(visit(a, 1).events[COUNT(want)].action, SEGALLOC_SNAPSHOT);
  sem_post(&gate);
  OK(segalloc_close(a));
}

static void pages(void) {
  segalloc_allocator a = open_on("sim", "history:100");
  OK(segalloc_free(a, take(a, 20 * MiB, NULL)));
  take(a, 80 * MiB, NULL); /* the idle segment is too small for it */
  seen s = visit(a, 1);
  int runs = 0, maps = 0;
  for (size_t i = 0; i < s.segment_count; i++) runs += s.segments[i].is_pages && !s.segments[i].is_small;
  for (size_t i = 0; i < s.event_count; i++) maps += s.events[i].action == SEGALLOC_SEGMENT_MAP;
  CHECK(runs == 1 && maps > 0);
  OK(segalloc_close(a));
}

static void on_mapped_segment(void *argument, const segalloc_event *event) {
  memset((void *)event->address, 1, event->size);
  on_event(argument, event);
}

static void subscribing(void) {
  segalloc_allocator a = open_on("host", NULL);
  seen s = {0};
  OK(segalloc_subscribe(a, on_mapped_segment, &s));
  char *block = take(a, 1000, NULL);
  CHECK(s.event_count == 1 && all_are(block, 1000, 1));
  OK(segalloc_close(a));
  EQUAL(s.event_count, 2);
  CHECK(s.events[0].action == SEGALLOC_SEGMENT_ALLOC && s.events[1].action == SEGALLOC_SEGMENT_FREE);
  CHECK(s.events[1].address == (uintptr_t)block && s.events[1].size == 2 * MiB);
}

int main(void) {
  blocks_and_history();
  pages();
  subscribing();
  return 0;
}

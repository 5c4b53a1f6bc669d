/* The calls from Go to the caller's functions. Structures come by value, so that Go need not put them on its heap. */
#include "entry.h"

_Thread_local int subscribers_running;

void run_kernel(uintptr_t kernel, uintptr_t argument) { ((void (*)(void *))kernel)((void *)argument); }

uintptr_t run_map(uintptr_t map, uintptr_t argument, size_t size) {
  return (uintptr_t)((void *(*)(void *, size_t))map)((void *)argument, size);
}

void run_unmap(uintptr_t unmap, uintptr_t segment) { ((void (*)(void *))unmap)((void *)segment); }

void run_subscriber(uintptr_t subscriber, uintptr_t argument, segalloc_event event) {
  subscribers_running++;
  ((void (*)(void *, const segalloc_event *))subscriber)((void *)argument, &event);
  subscribers_running--;
}

void visit_segment(const segalloc_visitor *visitor, segalloc_segment segment) {
  if (visitor->segment) visitor->segment(visitor->argument, &segment);
}

void visit_block(const segalloc_visitor *visitor, segalloc_block block) {
  if (visitor->block) visitor->block(visitor->argument, &block);
}

void visit_event(const segalloc_visitor *visitor, segalloc_event event) { visitor->event(visitor->argument, &event); }

uintptr_t capture_stack(segalloc_stack_source source) { return source.capture(); }

segalloc_frame_table resolve_stacks(segalloc_stack_source source, const uintptr_t *stacks, size_t count) {
  segalloc_frame_table table = {0};
  source.resolve(stacks, count, &table);
  return table;
}

void release_stack(segalloc_stack_source source, uintptr_t stack) { source.release(stack); }

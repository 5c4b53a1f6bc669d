/* What the Go side calls in entry.c, later.c and callbacks.c. */
#pragma once
#include "include/segalloc.h"

/* Takes over a message from malloc, as the calling thread's last error. */
void keep_error(char *message);
char *environment_entry(size_t i);

/* It counts the calling thread's. Calls that a subscriber makes free no waiting block, since that could call it again. */
extern _Thread_local int subscribers_running;

/* Go cannot call a pointer to a function, so these do. */
void run_kernel(uintptr_t kernel, uintptr_t argument);
uintptr_t run_map(uintptr_t map, uintptr_t argument, size_t size);
void run_unmap(uintptr_t unmap, uintptr_t segment);
void run_subscriber(uintptr_t subscriber, uintptr_t argument, segalloc_event event);
void visit_segment(const segalloc_visitor *visitor, segalloc_segment segment);
void visit_block(const segalloc_visitor *visitor, segalloc_block block);
void visit_event(const segalloc_visitor *visitor, segalloc_event event);
uintptr_t capture_stack(segalloc_stack_source source);
segalloc_frame_table resolve_stacks(segalloc_stack_source source, const uintptr_t *stacks, size_t count);
void release_stack(segalloc_stack_source source, uintptr_t stack);

/* Blocks from segalloc_free_later, oldest first. */
typedef struct batch {
  size_t count;
  uint64_t *slot; /* Go zeroes it once it has freed them */
  uintptr_t blocks[64];
} batch;

/* Reports whether a batch numbered up to last has been taken, and not yet freed. */
int any_in_progress(uint64_t last);

/* Has the next segalloc_free_later ask Go for a failure. */
void set_late_failure(void);

/* What entry.c calls in later.c. Each may enter Go. */
#pragma once
#include "entry.h"

segalloc_status free_later(uintptr_t block);
void free_waiting(void);

/* As free_waiting, but it also waits for the batches that other threads have taken so far. */
segalloc_status await_frees(segalloc_allocator a);

/* Frees what waits and allocates, in one entry. */
segalloc_status allocate(segalloc_allocator a, segalloc_pool pool, size_t size, uintptr_t stream, uintptr_t *out);

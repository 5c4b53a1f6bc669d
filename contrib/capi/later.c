/* To enter Go costs more than a free, so frees can wait here, and go in with the next allocation. */
#include "later.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "_cgo_export.h"

static atomic_flag waiting_lock = ATOMIC_FLAG_INIT;
static batch waiting;
static atomic_bool any_waiting, late_failure;

/* It is held for a few instructions, and unlike a mutex is released with a plain store.
 * A waiter sleeps in the end, for the sake of a holder of lower priority. */
static void lock_waiting(void) {
  for (int tries = 0; atomic_flag_test_and_set_explicit(&waiting_lock, memory_order_acquire); tries++) {
    if (tries < 100) sched_yield();
    else usleep(50);
  }
}

static void unlock_waiting(void) { atomic_flag_clear_explicit(&waiting_lock, memory_order_release); }

/* The thread that takes a batch frees it with no lock. Meanwhile the batch's number stands in a slot of in_progress. A free slot holds 0. */
enum { MAX_IN_PROGRESS = 1024 };
static _Atomic uint64_t in_progress[MAX_IN_PROGRESS], last_taken;
static atomic_size_t slots_used;

int any_in_progress(uint64_t last) {
  for (size_t i = 0, used = slots_used; i < used; i++) {
    uint64_t number = in_progress[i];
    if (number && number <= last) return 1;
  }
  return 0;
}

/* It needs the lock. */
static uint64_t *claim_slot(void) {
  size_t i = 0;
  while (in_progress[i]) {
    if ((i = (i + 1) % MAX_IN_PROGRESS) == 0) sched_yield();
  }
  if (i >= slots_used) slots_used = i + 1;
  uint64_t number = last_taken + 1;
  atomic_store_explicit(&last_taken, number, memory_order_relaxed);
  atomic_store_explicit(&in_progress[i], number, memory_order_release);
  return (uint64_t *)&in_progress[i];
}

void set_late_failure(void) { late_failure = 1; }

/* It needs the lock. */
static void move_waiting(batch *to) {
  if (!waiting.count) return;
  to->slot = claim_slot();
  memcpy(to->blocks, waiting.blocks, waiting.count * sizeof *waiting.blocks);
  to->count = waiting.count;
  waiting.count = 0;
  atomic_store_explicit(&any_waiting, 0, memory_order_release);
}

static batch *take_waiting(batch *to) {
  to->count = 0;
  if (atomic_load_explicit(&any_waiting, memory_order_acquire)) {
    lock_waiting();
    move_waiting(to);
    unlock_waiting();
  }
  return to;
}

static void free_batch(batch *due) {
  if (due->count) goFreeBatch(due);
}

void free_waiting(void) {
  batch due;
  if (!subscribers_running) free_batch(take_waiting(&due));
}

segalloc_status await_frees(segalloc_allocator a) {
  if (subscribers_running) return SEGALLOC_OK;
  free_waiting();
  uint64_t last = last_taken;
  return any_in_progress(last) ? goAwaitBatches(a, last) : SEGALLOC_OK;
}

segalloc_status allocate(segalloc_allocator a, segalloc_pool pool, size_t size, uintptr_t stream, uintptr_t *out) {
  batch due;
  take_waiting(&due);
  int behind = any_in_progress(due.count ? *due.slot - 1 : UINT64_MAX);
  segalloc_status status = goAlloc(&due, a, pool, size, stream, out);
  if (status != SEGALLOC_OUT_OF_MEMORY || !(behind || any_waiting)) return status;
  await_frees(a); /* there are frees that it may not have seen */
  return goAlloc(take_waiting(&due), a, pool, size, stream, out);
}

segalloc_status free_later(uintptr_t block) {
  batch due;
  due.count = 0;
  lock_waiting();
  waiting.blocks[waiting.count++] = block;
  atomic_store_explicit(&any_waiting, 1, memory_order_release);
  if (waiting.count == sizeof waiting.blocks / sizeof *waiting.blocks) move_waiting(&due);
  unlock_waiting();
  free_batch(&due);
  return late_failure && atomic_exchange(&late_failure, 0) ? goLateFailure() : SEGALLOC_OK;
}

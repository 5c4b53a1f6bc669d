/* A child is refused at once, whatever locks the parent's threads held when it was forked. */
#include "check.h"
#include <signal.h>
#include <sys/wait.h>

static segalloc_allocator a;
static int stop;

static void *keep_busy(void *stream) {
  while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) {
    OK(segalloc_free(a, take(a, 1000, stream)));
    FAILS(segalloc_free(a, &stop), INVALID, "no live block");
    OK(segalloc_free_later(take(a, 1000, stream)));
    stats_of(a);
  }
  return NULL;
}

static void check_signal_stack(void *unused) {
  (void)unused;
  stack_t stack;
  CHECK(sigaltstack(NULL, &stack) == 0);
  CHECK(!(stack.ss_flags & SS_DISABLE));
}

/* To enter Go as the thread exits would hang only now and then. But Go would always take back
 * the signal stack that it gave the thread, which the destructor of a later key can see. */
static void exit_thread_without_entering_go(void) {
  pthread_key_t key;
  CHECK(pthread_key_create(&key, check_signal_stack) == 0);
  CHECK(pthread_setspecific(key, &a) == 0);
  pthread_exit(NULL);
}

static void child(int leave_by_thread_exit) {
  alarm(10);
  segalloc_allocator fresh = a;
  void *block = &a;
  segalloc_stream stream = (void *)&a;
  segalloc_graph graph = {1};
  segalloc_pool pool = {1};
  segalloc_stats stats;
  const char *name = "";
#define CALL(call) FAILS(call, FORKED, "after fork")
  CALL(segalloc_open("host", 0, NULL, &fresh));
  CALL(segalloc_free_later(NULL));
  CALL(segalloc_nccl_get_async_error(NULL, &(int){0}));
#include "calls.h"
  CHECK(!fresh.id && !block && !stream && !graph.id && !pool.id && !name);
  if (leave_by_thread_exit) exit_thread_without_entering_go();
  exit(0);
}

int main(void) {
  a = open_on("host", NULL);
  pthread_t threads[3];
  for (size_t i = 0; i < COUNT(threads); i++) threads[i] = spawn(keep_busy, i ? new_stream(a) : NULL);
  for (int round = 0; round < 40; round++) {
    OK(segalloc_empty_cache(a));
    pid_t pid = fork();
    CHECK(pid >= 0);
    if (pid == 0) child(round % 2);
    int status;
    EQUAL(waitpid(pid, &status, 0), pid);
    EQUAL(status, 0);
  }
  __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
  for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
  OK(segalloc_close(a));
  return 0;
}

/* One of Go's threads has a long timer slack. Those that run the library's work keep the program's. */
#include "check.h"
#include <dlfcn.h>
#include <sys/prctl.h>

enum { STREAMS = 8, LONG_SLACK = 10 * 1000 * 1000 };

static int slow_threads;
static pthread_barrier_t all_running;

/* The library finds this before libc's. A new thread inherits the slack that its maker has here. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  int (*create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
  void *symbol = dlsym(RTLD_NEXT, "pthread_create");
  memcpy(&create, &symbol, sizeof symbol);
  if (prctl(PR_GET_TIMERSLACK) == LONG_SLACK) __atomic_add_fetch(&slow_threads, 1, __ATOMIC_SEQ_CST);
  return create(thread, attributes, run, argument);
}

/* The barrier makes each kernel take a thread of its own. */
static void read_slack(void *slack) {
  *(int *)slack = prctl(PR_GET_TIMERSLACK);
  pthread_barrier_wait(&all_running);
}

int main(void) {
  segalloc_allocator a = open_on("host", NULL);
  segalloc_stream streams[STREAMS];
  int slacks[STREAMS];
  pthread_barrier_init(&all_running, NULL, STREAMS);
  for (int i = 0; i < STREAMS; i++) {
    streams[i] = new_stream(a);
    OK(segalloc_host_launch(a, streams[i], read_slack, &slacks[i]));
  }
  for (int i = 0; i < STREAMS; i++) {
    OK(segalloc_stream_synchronize(a, streams[i]));
    EQUAL(slacks[i], prctl(PR_GET_TIMERSLACK));
  }
  EQUAL(__atomic_load_n(&slow_threads, __ATOMIC_SEQ_CST), 1);
  OK(segalloc_close(a));
  return 0;
}

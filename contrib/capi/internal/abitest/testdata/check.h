/* What the test programs share. A check that fails ends the process. */
#define _GNU_SOURCE
#include <pthread.h>
#include <segalloc.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MiB ((int64_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition)                                                \
  do {                                                                  \
    if (!(condition)) {                                                 \
      fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      _exit(1);                                                         \
    }                                                                   \
  } while (0)

#define EQUAL(got, want) equal(got, want, #got, __FILE__, __LINE__)
#define OK(call) expect(call, SEGALLOC_OK, "", #call, __FILE__, __LINE__)
#define FAILS(call, status, words) expect(call, SEGALLOC_##status, words, #call, __FILE__, __LINE__)

static inline void equal(int64_t got, int64_t want, const char *what, const char *file, int line) {
  if (got == want) return;
  fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, (long long)got, (long long)want);
  _exit(1);
}

static inline void expect(segalloc_status got, segalloc_status want, const char *words, const char *call,
                          const char *file, int line) {
  if (got == want && strstr(segalloc_last_error(), words)) return;
  fprintf(stderr, "%s:%d: %s\n  want status %d with \"%s\"\n  got %d: %s\n", file, line, call, (int)want, words,
          (int)got, segalloc_last_error());
  _exit(1);
}

static inline segalloc_allocator open_on(const char *backend, const char *settings) {
  segalloc_allocator a;
  OK(segalloc_open(backend, 0, settings, &a));
  return a;
}

static inline void *take(segalloc_allocator a, size_t size, segalloc_stream stream) {
  void *block;
  OK(segalloc_alloc(a, size, stream, &block));
  CHECK(block && (uintptr_t)block % 512 == 0);
  return block;
}

static inline segalloc_stream new_stream(segalloc_allocator a) {
  segalloc_stream stream;
  OK(segalloc_stream_create(a, &stream));
  CHECK(stream);
  return stream;
}

static inline segalloc_stats stats_of(segalloc_allocator a) {
  segalloc_stats stats;
  OK(segalloc_get_stats(a, &stats, sizeof stats));
  return stats;
}

static inline segalloc_pool new_pool(segalloc_allocator a, segalloc_pool_options options) {
  segalloc_pool pool;
  OK(segalloc_pool_create(a, &options, sizeof options, &pool));
  CHECK(pool.id);
  return pool;
}

static inline void *take_from(segalloc_allocator a, segalloc_pool pool, size_t size, segalloc_stream stream) {
  void *block;
  OK(segalloc_pool_alloc(a, pool, size, stream, &block));
  CHECK(block && (uintptr_t)block % 512 == 0);
  return block;
}

static inline void ignore_event(void *argument, const segalloc_event *event) { (void)argument, (void)event; }

static inline int all_are(const void *bytes, size_t size, int value) {
  const unsigned char *p = bytes;
  return p[0] == value && memcmp(p, p + 1, size - 1) == 0;
}

/* A kernel that keeps its stream busy until the semaphore is posted. */
static inline void wait_at(void *gate) {
  while (sem_wait(gate) != 0) continue;
}

static inline pthread_t spawn(void *(*body)(void *), void *argument) {
  pthread_t thread;
  EQUAL(pthread_create(&thread, NULL, body, argument), 0);
  return thread;
}

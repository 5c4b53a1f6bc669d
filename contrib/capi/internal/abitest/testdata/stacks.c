/* The caller's stacks reach visitors as handles and dumps as frames, and each is released once. */
#include "check.h"

enum { MOST = 20000, MANY = 9000 }; /* MANY takes two calls of resolve */

/* A handle is a place in these. */
static int line_of[MOST], released[MOST];
static uintptr_t handles;
static __thread int line;
static int lookups, can_resolve = 1;

static uintptr_t capture(void) {
  if (!line) return 0;
  CHECK(++handles < MOST);
  line_of[handles] = line;
  return handles;
}

static int is_released(uintptr_t stack) { return __atomic_load_n(&released[stack], __ATOMIC_SEQ_CST); }
static void release(uintptr_t stack) { EQUAL(__atomic_fetch_add(&released[stack], 1, __ATOMIC_SEQ_CST), 0); }

static void resolve(const uintptr_t *stacks, size_t count, segalloc_frame_table *out) {
  static const segalloc_frame frames[] = {{"outer", "script.py", 99}, {"first", "script.py", 1}, {"second", "script.py", 2}, {"third", NULL, 3}};
  static uint64_t indices[2 * MOST];
  static size_t ends[MOST];
  lookups++;
  for (size_t i = 0; i < count; i++) {
    CHECK(!is_released(stacks[i]));
    indices[2 * i] = line_of[stacks[i]];
    ends[i] = 2 * i + 2;
  }
  if (can_resolve) *out = (segalloc_frame_table){frames, COUNT(frames), indices, ends};
}

static int dump_has(segalloc_allocator a, const char *words) {
  OK(segalloc_dump(&a, 1, "dump.json"));
  FILE *file = fopen("dump.json", "r");
  char *text = NULL;
  CHECK(file && getdelim(&text, &(size_t){0}, 0, file) > 0 && fclose(file) == 0);
  int found = strstr(text, words) != NULL;
  free(text);
  return found;
}

static void on_event(void *text, const segalloc_event *event) {
  if (event->action != SEGALLOC_SNAPSHOT) ((char *)text)[strlen(text)] = (char)('0' + line_of[event->stack]);
}

static void on_block(void *stack, const segalloc_block *block) {
  if (block->state == SEGALLOC_ALLOCATED) *(uintptr_t *)stack = block->stack;
}

static uintptr_t capture_nothing(void) { return 0; }

int main(void) {
  segalloc_allocator a = open_on("sim", "history:100000");
  OK(segalloc_free_later(take(a, 1, NULL)));
  line = 1;
  OK(segalloc_record_stacks(a, &(segalloc_stack_source){capture, resolve, release}));
  take(a, 1, NULL);
  line = 2;
  void *large = take(a, 20 * MiB, NULL);
  line = 0;
  OK(segalloc_free(a, large));
  line = 3;
  OK(segalloc_empty_cache(a));

  char lines[32] = "";
  OK(segalloc_visit(a, &(segalloc_visitor){NULL, NULL, on_event, lines}));
  CHECK(strcmp(lines, "0000" "1" "22" "00" "3") == 0);
  uintptr_t kept = 0;
  OK(segalloc_visit(a, &(segalloc_visitor){NULL, on_block, NULL, &kept}));
  CHECK(line_of[kept] == 1 && lookups == 0);

  line = 1;
  for (int i = 0; i < MANY / 2; i++) OK(segalloc_free(a, take(a, 1, NULL)));
  OK(segalloc_record_stacks(a, NULL));
  FAILS(segalloc_record_stacks(a, &(segalloc_stack_source){capture_nothing, resolve, release}), INVALID, "another source");
  OK(segalloc_record_stacks(a, &(segalloc_stack_source){capture, resolve, release}));
  OK(segalloc_record_stacks(a, NULL));
  uintptr_t last = handles;
  OK(segalloc_free(a, take(a, 1, NULL)));
  EQUAL(handles, last);
  CHECK(dump_has(a, "\"second\""));
  EQUAL(lookups, 2);
  CHECK(dump_has(a, "\"third\"") && dump_has(a, "\"outer\""));
  can_resolve = 0;
  CHECK(!dump_has(a, "\"outer\""));

  /* Once the history has gone, only the live block keeps its stack. Snapshots make the garbage that has Go collect. */
  OK(segalloc_record_history(a, 0));
  OK(segalloc_record_history(a, 1000));
  while (!is_released(last - 10)) {
    OK(segalloc_free(a, take(a, 1, NULL)));
    OK(segalloc_dump(&a, 1, "dump.json"));
  }
  CHECK(!is_released(kept));
  OK(segalloc_close(a));
  return 0;
}

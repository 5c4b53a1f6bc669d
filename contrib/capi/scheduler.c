/* Has the Go runtime's monitor thread look at the others only once in 10 ms.
 *
 * A C thread never passes through Go's scheduler, so the monitor takes it for a goroutine that will not yield. Whenever
 * the monitor looks, which is then every 70 us, it takes the thread's processor away or interrupts its call. That costs the
 * thread from 4 to 70 us. The monitor sleeps for 10 ms in any idle Go program, and a timer slack makes it sleep as long here.
 *
 * A thread inherits the slack of the one that makes it. So the linker sends Go's calls of pthread_create here (scheduler.go),
 * and Go's other threads get the slack of the thread that loaded the library, which keeps their timers punctual. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>

/* In a library, Go makes its first threads in this order. Should that change, one of its other threads would have late timers. */
enum { MAIN_THREAD, MONITOR_THREAD };

enum { MONITOR_SLACK_NS = 10 * 1000 * 1000 };

int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  static atomic_ulong made;
  static long usual_slack;
  unsigned long number = made++;
  long own_slack = prctl(PR_GET_TIMERSLACK);
  if (number == MAIN_THREAD) usual_slack = own_slack;
  if (own_slack <= 0) return __real_pthread_create(thread, attributes, run, argument); /* The kernel applies none. */

  prctl(PR_SET_TIMERSLACK, number == MONITOR_THREAD ? (long)MONITOR_SLACK_NS : usual_slack);
  int failure = __real_pthread_create(thread, attributes, run, argument);
  prctl(PR_SET_TIMERSLACK, own_slack);
  return failure;
}

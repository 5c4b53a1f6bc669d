package main

// glibc gives each thread an arena of 64 MiB and a stack of 8 MiB. Under a cap on address space (ulimit -v), as some
// clusters set, those leave no room for Go's heap, and the process crashes at random. The threads hardly use either,
// so this function makes both small. It is in C because it must run before the Go runtime starts its threads.

/*
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

__attribute__((constructor)) static void keepThreadsSmall(void) {
#ifdef M_ARENA_MAX
	struct rlimit limit;
	pthread_attr_t attr;
	if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
		return;
	}
	mallopt(M_ARENA_MAX, 1);
	if (limit.rlim_cur <= 2ULL << 30 && pthread_attr_init(&attr) == 0) {
		pthread_attr_setstacksize(&attr, 512 << 10);
		pthread_setattr_default_np(&attr);
		pthread_attr_destroy(&attr);
	}
#endif
}
*/
import "C"

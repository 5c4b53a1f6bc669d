package main

// Under a cap on address space (ulimit -v), glibc's arena of 64 MiB and stack of 8 MiB for each thread would
// leave the heap none, and end the process at random. Even an init function would come too late: this runs
// before the Go runtime starts its threads, which hardly use either.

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

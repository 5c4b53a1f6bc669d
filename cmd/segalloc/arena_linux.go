package main

// Under a cap on address space (ulimit -v), glibc's 64 MiB for each thread would leave the heap none, and
// end the process at random. This runs before the Go runtime starts its threads, which hardly use malloc.

/*
#include <malloc.h>
#include <sys/resource.h>

__attribute__((constructor)) static void shareOneArena(void) {
#ifdef M_ARENA_MAX
	struct rlimit limit;
	if (getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
		mallopt(M_ARENA_MAX, 1);
	}
#endif
}
*/
import "C"

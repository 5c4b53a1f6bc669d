package main

// #include "entry.h"
import "C"

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
)

// lateFailure is the first in a batch that segalloc_free_later has not returned yet.
var lateFailure atomic.Pointer[error]

func failLate(err error) {
	lateFailure.CompareAndSwap(nil, &err)
	C.set_late_failure()
}

func freeBatch(due *C.batch) {
	if due.count > 0 {
		freeBlocks(due.blocks[:due.count])
		atomic.StoreUint64((*uint64)(due.slot), 0)
	}
}

// freeBlocks goes on after a panic: the other blocks, and the call that has brought them, may be another allocator's.
func freeBlocks(blocks []C.uintptr_t) {
	defer func() {
		if cause := recover(); cause != nil {
			failLate(panicked(cause))
			freeBlocks(blocks[1:])
		}
	}()
	for ; len(blocks) > 0; blocks = blocks[1:] {
		if err := sessions.Free(device.Ptr(blocks[0])); err != nil {
			failLate(err)
		}
	}
}

//export goAwaitBatches
func goAwaitBatches(a C.segalloc_allocator, last C.uint64_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		const spin, pollInterval = 100 * time.Microsecond, 100 * time.Microsecond
		for start := time.Now(); C.any_in_progress(last) != 0; {
			if waited := time.Since(start); waited > s.Memory.Timeout() {
				return fmt.Errorf("segalloc: %w: another thread is still freeing blocks from segalloc_free_later", alloc.ErrBusy)
			} else if waited > spin {
				time.Sleep(pollInterval)
			}
		}
		return nil
	})
}

//export goFreeBatch
func goFreeBatch(due *C.batch) C.segalloc_status {
	return enter(func() error {
		freeBatch(due)
		return nil
	})
}

//export goLateFailure
func goLateFailure() C.segalloc_status {
	return enter(func() error {
		if err := lateFailure.Swap(nil); err != nil {
			return *err
		}
		return nil
	})
}

package main

// #include "entry.h"
import "C"

import (
	"fmt"
	"time"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
)

var library session.NCCL

//export goNCCLAttach
func goNCCLAttach(a C.segalloc_allocator, comm C.uintptr_t, flags C.unsigned) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		pools := s.Memory.Hooks
		switch flags {
		case 0:
		case C.SEGALLOC_ATTACH_DESPITE_NVLS:
			pools = pools.WithAllPools()
		case C.SEGALLOC_ATTACH_NO_POOLS:
			pools = pools.WithPools()
		default:
			return fmt.Errorf("segalloc: %w: unknown flags, or both: %#x", alloc.ErrInvalid, uint(flags))
		}
		if err := readEnvironment(); err != nil {
			return err
		}
		return s.Attach(library.Adopt, nccl.Handle(comm), pools)
	})
}

//export goNCCLAddPool
func goNCCLAddPool(a C.segalloc_allocator, comm C.uintptr_t, pool C.segalloc_pool) C.segalloc_status {
	return withPool(a, pool, func(s *session.Session, p *alloc.Pool) error { return s.AddPool(nccl.Handle(comm), p) })
}

//export goNCCLRemovePool
func goNCCLRemovePool(a C.segalloc_allocator, comm C.uintptr_t, pool C.segalloc_pool, milliseconds C.int) C.segalloc_status {
	return withPool(a, pool, func(s *session.Session, p *alloc.Pool) error {
		return s.RemovePool(nccl.Handle(comm), p, time.Duration(milliseconds)*time.Millisecond)
	})
}

//export goNCCLGetAsyncError
func goNCCLGetAsyncError(comm C.uintptr_t, out *C.int) C.segalloc_status {
	return enter(func() error {
		if out == nil {
			return errNull("out")
		}
		state, err := library.AsyncError(nccl.Handle(comm))
		*out = C.int(state)
		return err
	})
}

//export goNCCLLock
func goNCCLLock(a C.segalloc_allocator, comm C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Lock(nccl.Handle(comm)) })
}

//export goNCCLUse
func goNCCLUse(a C.segalloc_allocator, comm, address, stream C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		return s.Use(nccl.Handle(comm), device.Ptr(address), device.StreamID(stream))
	})
}

//export goNCCLUnlock
func goNCCLUnlock(a C.segalloc_allocator, comm C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Unlock(nccl.Handle(comm)) })
}

//export goNCCLDetach
func goNCCLDetach(a C.segalloc_allocator, comm C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Detach(nccl.Handle(comm)) })
}

//export goNCCLAbort
func goNCCLAbort(a C.segalloc_allocator, comm C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Abort(nccl.Handle(comm)) })
}

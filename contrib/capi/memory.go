package main

// #include "entry.h"
import "C"

import (
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
)

//export goAlloc
func goAlloc(due *C.batch, a C.segalloc_allocator, pool C.segalloc_pool, size C.size_t, stream C.uintptr_t, out *C.uintptr_t) C.segalloc_status {
	return enter(func() error {
		freeBatch(due)
		s, err := sessions.Find(session.ID(a.id))
		if err != nil {
			return err
		}
		if out == nil {
			return errNull("out")
		}
		in, err := s.Pool(session.ID(pool.id))
		if err != nil {
			return err
		}
		p, err := s.AllocIn(in, sizeOf(size), device.StreamID(stream))
		*out = C.uintptr_t(p)
		return err
	})
}

//export goFree
func goFree(a C.segalloc_allocator, block C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Free(device.Ptr(block)) })
}

//export goFreeOn
func goFreeOn(a C.segalloc_allocator, block, stream C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.FreeOn(device.Ptr(block), device.StreamID(stream)) })
}

//export goResize
func goResize(a C.segalloc_allocator, block C.uintptr_t, size C.size_t, out *C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if out == nil {
			return errNull("out")
		}
		p, err := s.Resize(device.Ptr(block), sizeOf(size))
		*out = C.uintptr_t(p)
		return err
	})
}

//export goLookup
func goLookup(a C.segalloc_allocator, address C.uintptr_t, block *C.uintptr_t, size *C.size_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if block == nil || size == nil {
			return errNull("block or size")
		}
		b := s.Lookup(device.Ptr(address))
		*block, *size = C.uintptr_t(b.Ptr()), C.size_t(b.Size())
		return nil
	})
}

//export goRecordStream
func goRecordStream(a C.segalloc_allocator, address, stream C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.RecordStream(device.Ptr(address), device.StreamID(stream)) })
}

//export goEmptyCache
func goEmptyCache(a C.segalloc_allocator) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Memory.EmptyCache() })
}

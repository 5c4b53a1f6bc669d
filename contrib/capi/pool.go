package main

// #include "entry.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/trace"
)

// withPool is enter for a call on an open pool.
func withPool(a C.segalloc_allocator, pool C.segalloc_pool, body func(*session.Session, *alloc.Pool) error) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		p, err := s.Pool(session.ID(pool.id))
		if err != nil {
			return err
		}
		return body(s, p)
	})
}

//export goPoolCreate
func goPoolCreate(a C.segalloc_allocator, from *C.segalloc_pool_options, argument C.uintptr_t, out *C.segalloc_pool) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if from == nil || out == nil {
			return errNull("options or out")
		}
		options, err := poolOptions(from, argument)
		if err != nil {
			return err
		}
		id, err := s.NewPool(cmp.Or(C.GoString(from.name), "pool"), options...)
		out.id = C.uint64_t(id)
		return err
	})
}

func poolOptions(from *C.segalloc_pool_options, argument C.uintptr_t) ([]alloc.PoolOption, error) {
	switch {
	case from.flags&^(C.SEGALLOC_POOL_USE_ON_OOM|C.SEGALLOC_POOL_NO_SPLIT) != 0:
		return nil, fmt.Errorf("segalloc: %w: unknown flags in %#x", alloc.ErrInvalid, uint(from.flags))
	case (from._map == nil) != (from.unmap == nil):
		return nil, errNull("one of map and unmap")
	}
	id := trace.PoolID{uint64(from.shown_as[0]), uint64(from.shown_as[1])}
	options := []alloc.PoolOption{alloc.PoolID(id), alloc.PoolPages(false), alloc.OpenDuringGraphs()}
	if from.policy != nil {
		policy, err := alloc.ParsePolicy(C.GoString(from.policy))
		if err != nil {
			return nil, err
		}
		options = append(options, alloc.PoolPolicy(policy))
	}
	if from.flags&C.SEGALLOC_POOL_USE_ON_OOM != 0 {
		options = append(options, alloc.Lent())
	}
	if from.flags&C.SEGALLOC_POOL_NO_SPLIT != 0 {
		options = append(options, alloc.NoSplit())
	}
	if from._map != nil {
		source := segmentSource{C.uintptr_t(uintptr(unsafe.Pointer(from._map))), C.uintptr_t(uintptr(unsafe.Pointer(from.unmap))), argument}
		options = append(options, alloc.PoolSource(source))
	}
	return options, nil
}

// segmentSource is the functions of a segalloc_pool_options.
type segmentSource struct{ mapFunction, unmapFunction, argument C.uintptr_t }

func (s segmentSource) Map(size device.Size) (device.Ptr, error) {
	if p := C.run_map(s.mapFunction, s.argument, C.size_t(size)); p != 0 {
		return device.Ptr(p), nil
	}
	return 0, fmt.Errorf("the pool's own allocator: %w", alloc.ErrOutOfMemory)
}

func (s segmentSource) Unmap(p device.Ptr) error {
	C.run_unmap(s.unmapFunction, C.uintptr_t(p))
	return nil
}

//export goPoolAllocAt
func goPoolAllocAt(a C.segalloc_allocator, pool C.segalloc_pool, address C.uintptr_t, size C.size_t, stream C.uintptr_t) C.segalloc_status {
	return withPool(a, pool, func(s *session.Session, p *alloc.Pool) error {
		return s.AllocAt(p, device.Ptr(address), sizeOf(size), device.StreamID(stream))
	})
}

//export goPoolClose
func goPoolClose(a C.segalloc_allocator, pool C.segalloc_pool) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.ClosePool(session.ID(pool.id)) })
}

//export goFindSegment
func goFindSegment(a C.segalloc_allocator, address C.uintptr_t, start *C.uintptr_t, size *C.size_t, pool *C.segalloc_pool) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if start == nil || size == nil || pool == nil {
			return errNull("start, size or pool")
		}
		seg, _, _ := s.Memory.Lookup(device.Ptr(address))
		*start, *size, pool.id = C.uintptr_t(seg.Addr), C.size_t(seg.Size), C.uint64_t(s.PoolNamed(seg.Pool))
		return nil
	})
}

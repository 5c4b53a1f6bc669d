package main

// #include "entry.h"
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/ipc"
)

//export goShare
func goShare(a C.segalloc_allocator, address C.uintptr_t, out *C.segalloc_shared) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if out == nil {
			return errNull("out")
		}
		handle, offset, err := s.Share(device.Ptr(address))
		if err != nil {
			return err
		}
		if len(handle) >= len(out.text) {
			return fmt.Errorf("segalloc: %w: a handle of %d bytes", errInternal, len(handle))
		}
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&out.text)), len(out.text)), handle)
		out.offset = C.size_t(offset)
		return nil
	})
}

//export goImport
func goImport(a C.segalloc_allocator, text *C.char, out *C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if text == nil || out == nil {
			return errNull("text or out")
		}
		p, err := s.Import(ipc.Handle(C.GoString(text)))
		*out = C.uintptr_t(p)
		return err
	})
}

//export goUnimport
func goUnimport(a C.segalloc_allocator, start C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Unimport(device.Ptr(start)) })
}

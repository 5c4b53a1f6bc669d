package main

// #include "entry.h"
import "C"

import (
	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
)

//export goOpen
func goOpen(backend *C.char, ordinal C.int, settings *C.char, out *C.segalloc_allocator) C.segalloc_status {
	return enter(func() error {
		if out == nil {
			return errNull("out")
		}
		if err := readEnvironment(); err != nil {
			return err
		}
		id, err := sessions.Open(segalloc.Backend(C.GoString(backend)), int(ordinal), C.GoString(settings))
		out.id = C.uint64_t(id)
		return err
	})
}

// backendNames are never freed.
var backendNames = map[segalloc.Backend]*C.char{
	segalloc.CUDA: C.CString(string(segalloc.CUDA)),
	segalloc.Host: C.CString(string(segalloc.Host)),
	segalloc.Sim:  C.CString(string(segalloc.Sim)),
}

//export goGetBackend
func goGetBackend(a C.segalloc_allocator, out **C.char) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if out == nil {
			return errNull("out")
		}
		*out = backendNames[segalloc.Backend(s.Memory.Device().Info().Backend)]
		return nil
	})
}

//export goClose
func goClose(a C.segalloc_allocator) C.segalloc_status {
	return enter(func() error { return sessions.Close(session.ID(a.id)) })
}

//export goConfigure
func goConfigure(a C.segalloc_allocator, settings *C.char) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if settings == nil {
			return errNull("settings")
		}
		return s.Memory.Configure(C.GoString(settings))
	})
}

//export goGetTimeout
func goGetTimeout(a C.segalloc_allocator, out *C.int64_t) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if out == nil {
			return errNull("milliseconds")
		}
		*out = C.int64_t(s.Memory.Timeout().Milliseconds())
		return nil
	})
}

//export goSynchronize
func goSynchronize(a C.segalloc_allocator) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Memory.Synchronize() })
}

//export goSetLimit
func goSetLimit(a C.segalloc_allocator, bytes C.size_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Memory.SetLimit(sizeOf(bytes)) })
}

//export goAllowPeer
func goAllowPeer(a C.segalloc_allocator, ordinal C.int) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.AllowPeer(int(ordinal)) })
}

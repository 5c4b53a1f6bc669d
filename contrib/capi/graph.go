package main

// #include "entry.h"
import "C"

import (
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
)

//export goCaptureBegin
func goCaptureBegin(a C.segalloc_allocator, stream C.uintptr_t, share, out *C.segalloc_graph) C.segalloc_status {
	return with(a, func(s *session.Session) error {
		if out == nil {
			return errNull("out")
		}
		var shared *session.ID
		if share != nil {
			shared = new(session.ID(share.id))
		}
		id, err := s.BeginCapture(device.StreamID(stream), shared)
		out.id = C.uint64_t(id)
		return err
	})
}

//export goCaptureBeginIn
func goCaptureBeginIn(a C.segalloc_allocator, stream C.uintptr_t, pool C.segalloc_pool, out *C.segalloc_graph) C.segalloc_status {
	return withPool(a, pool, func(s *session.Session, p *alloc.Pool) error {
		if out == nil {
			return errNull("out")
		}
		id, err := s.BeginCaptureIn(device.StreamID(stream), p)
		out.id = C.uint64_t(id)
		return err
	})
}

//export goCaptureInclude
func goCaptureInclude(a C.segalloc_allocator, graph C.segalloc_graph, stream C.uintptr_t) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.Include(session.ID(graph.id), device.StreamID(stream)) })
}

//export goCaptureEnd
func goCaptureEnd(a C.segalloc_allocator, graph C.segalloc_graph) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.EndCapture(session.ID(graph.id)) })
}

//export goGraphClose
func goGraphClose(a C.segalloc_allocator, graph C.segalloc_graph) C.segalloc_status {
	return with(a, func(s *session.Session) error { return s.CloseGraph(session.ID(graph.id)) })
}

// Command capi is libsegalloc.so, the allocator for C, C++ and Rust callers. Build it with its Makefile.
// The header include/segalloc.h describes the calls.
//
// A call passes three layers: entry.c refuses a forked child, the functions here
// convert types and stop panics, and package session does the work.
package main

// #include "entry.h"
import "C"

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"math"
	"runtime/debug"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/cuda"
)

func main() {}

// Go's build cache sees a change in another folder only if the file is embedded.
//
//go:embed include/segalloc.h
var _ string

var sessions session.Table

var errInternal = errors.New("internal error")

// panicked is the error for a panic that has just been recovered.
func panicked(cause any) error {
	return fmt.Errorf("segalloc: %w: %v\n%s", errInternal, cause, debug.Stack())
}

// enter runs the body of a call, and turns its error or its panic into a status and a message.
func enter(body func() error) (status C.segalloc_status) {
	defer func() {
		if cause := recover(); cause != nil {
			C.keep_error(C.CString(panicked(cause).Error()))
			status = C.SEGALLOC_INTERNAL
		}
	}()
	err := body()
	if err == nil {
		return C.SEGALLOC_OK
	}
	C.keep_error(C.CString(err.Error()))
	return statusOf(err)
}

// with is enter for a call on an open allocator.
func with(a C.segalloc_allocator, body func(*session.Session) error) C.segalloc_status {
	return enter(func() error {
		s, err := sessions.Find(session.ID(a.id))
		if err != nil {
			return err
		}
		return body(s)
	})
}

// statuses is in order of precedence, since an error can match several.
var statuses = []struct {
	status C.segalloc_status
	errs   []error
}{
	{C.SEGALLOC_INTERNAL, []error{errInternal}},
	{C.SEGALLOC_BUSY, []error{session.ErrUnfinished}},
	{C.SEGALLOC_OUT_OF_MEMORY, []error{alloc.ErrOutOfMemory}},
	{C.SEGALLOC_BUSY, []error{alloc.ErrBusy}},
	{C.SEGALLOC_FAULT, []error{device.ErrFault}},
	{C.SEGALLOC_CORRUPT, []error{alloc.ErrCorrupt, alloc.ErrLeak}},
	{C.SEGALLOC_ABORTED, []error{comm.ErrAborted}},
	{C.SEGALLOC_BUSY, []error{context.DeadlineExceeded}},
	{C.SEGALLOC_UNAVAILABLE, []error{cuda.ErrUnavailable, nccl.ErrNotFound, nccl.ErrTooOld}},
	{C.SEGALLOC_INVALID, []error{alloc.ErrInvalid, alloc.ErrClosed, alloc.ErrFreed, alloc.ErrForeign, alloc.ErrCapturing, alloc.ErrSpans}},
}

func statusOf(err error) C.segalloc_status {
	for _, s := range statuses {
		for _, target := range s.errs {
			if errors.Is(err, target) {
				return s.status
			}
		}
	}
	return C.SEGALLOC_FAILED
}

func errNull(parameter string) error {
	return fmt.Errorf("segalloc: %w: %s is NULL", alloc.ErrInvalid, parameter)
}

// sizeOf saturates, so that a size beyond Go's is too large and not negative.
func sizeOf(n C.size_t) device.Size { return device.Size(min(n, math.MaxInt64)) }

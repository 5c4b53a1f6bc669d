package main

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/contrib/capi/internal/session"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The numbers are part of the ABI.
func TestStatuses(t *testing.T) {
	for want, errs := range map[int][]error{
		1: {alloc.ErrInvalid, alloc.ErrClosed, alloc.ErrFreed, alloc.ErrCapturing, alloc.ErrSpans},
		2: {&alloc.OOMError{Cause: &alloc.BusyError{}}},
		3: {&alloc.BusyError{}, context.DeadlineExceeded, errors.Join(alloc.ErrOutOfMemory, comm.ErrAborted, session.ErrUnfinished)},
		4: {nccl.ErrNotFound, nccl.ErrTooOld},
		5: {&comm.AbortError{Cause: device.ErrFault}},
		6: {alloc.ErrCorrupt, alloc.ErrLeak},
		7: {&comm.AbortError{Cause: context.DeadlineExceeded}},
		9: {errors.ErrUnsupported},
	} {
		for _, err := range errs {
			assert.EqualValues(t, want, statusOf(err), "%v", err)
		}
	}
}

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"structs"
	"time"

	"github.com/segalloc/segalloc"
	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/comm"
	"github.com/segalloc/segalloc/comm/nccl"
	"github.com/segalloc/segalloc/device/cuda"
	"github.com/segalloc/segalloc/internal/dylib"
)

// bare is a communicator that is made and called as a C program would.
type bare struct {
	gpu       *cuda.Device
	handle    nccl.Handle
	side      *alloc.Stream
	gate, end uintptr // CUevents, which go with the process

	allGather, destroy, record, wait dylib.Func
}

func (m machine) newBare(mem *segalloc.Memory, id nccl.UniqueID, rank int) (*bare, error) {
	type byValue struct {
		_  structs.HostLayout
		id nccl.UniqueID
	}
	const untimed = 2
	lib, libErr := dylib.Open(m.lib.Path())
	driver, driverErr := dylib.Open("libcuda.so.1")
	side, streamErr := mem.NewStream()
	if err := errors.Join(libErr, driverErr, streamErr); err != nil {
		return nil, err
	}
	b := &bare{
		gpu: mem.Device().(*cuda.Device), side: side, allGather: lib.Find("ncclAllGather"), destroy: lib.Find("ncclCommDestroy"),
		record: driver.Find("cuEventRecord"), wait: driver.Find("cuStreamWaitEvent"),
	}
	var create func(c *nccl.Handle, size int32, id byValue, rank int32) int32
	var newEvent func(e *uintptr, flags uint32) int32
	dylib.Bind(lib, &create, "ncclCommInitRank")
	dylib.Bind(driver, &newEvent, "cuEventCreate")
	if err := errors.Join(lib.Err(), driver.Err()); err != nil {
		return nil, err
	}
	return b, b.gpu.Do(func() error {
		return check(cmp.Or(create(&b.handle, ranks, byValue{id: id}, int32(rank)), newEvent(&b.gate, untimed), newEvent(&b.end, untimed)))
	})
}

func check(result int32) error {
	if result != 0 {
		return fmt.Errorf("error %d from NCCL or the driver", result)
	}
	return nil
}

// burst makes the context current once for all its calls. If ordered, each runs after s and has an event behind it.
func (b *bare) burst(ctx context.Context, send, recv alloc.Block, s *alloc.Stream, ordered bool) (took time.Duration, err error) {
	side := uintptr(b.side.ID())
	err = b.gpu.Do(func() error {
		var result int32
		start := time.Now()
		for i := 0; i < inABurst && result == 0; i++ {
			if ordered {
				result = b.record.Call(b.gate, uintptr(s.ID())) | b.wait.Call(side, b.gate, 0)
			}
			result |= b.allGather.Call(uintptr(send.Ptr()), uintptr(recv.Ptr()), uintptr(small), uintptr(comm.Uint8), uintptr(b.handle), side)
			if ordered {
				result |= b.record.Call(b.end, side)
			}
		}
		took = time.Since(start) / inABurst
		return check(result)
	})
	return took, errors.Join(err, b.side.Synchronize(ctx))
}

func (b *bare) close() error {
	return b.gpu.Do(func() error { return check(b.destroy.Call(uintptr(b.handle))) })
}

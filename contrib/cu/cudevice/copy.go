package cudevice

import (
	"context"
	"slices"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/segalloc/segalloc/device"
)

// stageSize is the most bytes that one call copies to or from Go memory.
//
// They pass through a buffer of their own. cu gives cgo a bare pointer, so cgo checks the
// whole Go object around it, and panics if the caller's bytes share one with a pointer.
const stageSize = 4 << 20

// transfer calls f if there are any bytes, and they are in range at each address.
func (s *stream) transfer(n device.Size, f func() error, starts ...device.Ptr) error {
	return s.use(func() error {
		if n == 0 {
			return nil
		}
		if err := s.dev.checkRanges(n, starts...); err != nil {
			return err
		}
		return f()
	})
}

// staged calls f for each part of data, with its address on the device and a buffer of its size.
func (s *stream) staged(p device.Ptr, data []byte, f func(at cu.DevicePtr, part, stage []byte) error) error {
	return s.transfer(device.Size(len(data)), func() error {
		stage, at := make([]byte, min(len(data), stageSize)), cu.DevicePtr(p)
		for part := range slices.Chunk(data, stageSize) {
			if err := f(at, part, stage[:len(part)]); err != nil {
				return err
			}
			at += stageSize
		}
		return nil
	}, p)
}

// settle returns once the driver is done with the Go memory that a call gave it.
func (s *stream) settle(call string, err error) error {
	if err == nil && s.dev.coherent {
		return check("cuStreamSynchronize", s.raw.Synchronize())
	}
	return check(call, err)
}

func (s *stream) Upload(dst device.Ptr, src []byte) error {
	return s.staged(dst, src, func(at cu.DevicePtr, part, stage []byte) error {
		copy(stage, part)
		return s.settle("cuMemcpyHtoDAsync", cu.MemcpyHtoDAsync(at, unsafe.Pointer(&stage[0]), int64(len(stage)), s.raw))
	})
}

func (s *stream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	return s.staged(src, dst, func(at cu.DevicePtr, part, stage []byte) error {
		err := s.settle("cuMemcpyDtoHAsync", cu.MemcpyDtoHAsync(unsafe.Pointer(&stage[0]), at, int64(len(stage)), s.raw))
		if err == nil {
			copy(part, stage)
		}
		return err
	})
}

func (s *stream) Copy(dst, src device.Ptr, n device.Size) error {
	return s.transfer(n, func() error {
		return check("cuMemcpyDtoDAsync", cu.MemcpyDtoDAsync(cu.DevicePtr(dst), cu.DevicePtr(src), int64(n), s.raw))
	}, dst, src)
}

func (s *stream) Fill(dst device.Ptr, value byte, n device.Size) error {
	return s.transfer(n, func() error {
		return check("cuMemsetD8Async", cu.MemsetD8Async(cu.DevicePtr(dst), value, int64(n), s.raw))
	}, dst)
}

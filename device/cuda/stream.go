package cuda

import (
	"context"
	"errors"
	"runtime"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/device/internal/capture"
	"github.com/segalloc/segalloc/internal/poll"
)

type stream struct {
	dev   *Device
	id    device.StreamID
	owned bool // destroyed by Close
	life  lifetime
}

// DefaultStream returns the legacy default stream.
func (d *Device) DefaultStream() device.Stream { return d.defaultStream }

// NewStream makes a stream that does not synchronise with the default stream.
func (d *Device) NewStream() (device.Stream, error) {
	s := &stream{dev: d, owned: true}
	if err := d.call("cuStreamCreate", func() result { return d.api.streamCreate(&s.id, streamNonBlocking) }); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *stream) ID() device.StreamID   { return s.id }
func (s *stream) Device() device.Device { return s.dev }

func (s *stream) call(name string, f func() result) error {
	return s.life.use("stream", func() error { return s.dev.call(name, f) })
}

// transfer makes a call on n bytes. The driver judges the ranges, since they
// may be another library's memory.
func (s *stream) transfer(name string, n device.Size, f func() result) error {
	return s.call(name, func() result {
		switch {
		case n < 0:
			return errInvalid
		case n == 0:
			return success
		}
		return f()
	})
}

// Upload must be done with src when it returns. The driver sees to that by
// staging the bytes, except where the GPU can read them in place.
func (s *stream) Upload(dst device.Ptr, src []byte) error {
	defer runtime.KeepAlive(src)
	n := device.Size(len(src))
	switch capturing, err := s.capturing(); {
	case err != nil:
		return err
	case capturing:
		return capture.UploadError(s.dev.info)
	}
	return s.transfer("cuMemcpyHtoDAsync", n, func() result {
		if r := s.dev.api.upload(dst, &src[0], n, s.id); r != success || !s.dev.coherent {
			return r
		}
		return s.dev.api.streamSync(s.id)
	})
}

// Download cannot be cancelled once the GPU has dst, so it waits for the stream first.
func (s *stream) Download(ctx context.Context, dst []byte, src device.Ptr) error {
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	defer runtime.KeepAlive(dst)
	n := device.Size(len(dst))
	return s.transfer("cuMemcpyDtoHAsync", n, func() result {
		if r := s.dev.api.download(&dst[0], src, n, s.id); r != success || !s.dev.coherent {
			return r
		}
		return s.dev.api.streamSync(s.id)
	})
}

// Copy uses the device-to-device call for pinned host memory too, since the GPU has
// addresses for it. Unlike cuMemcpyAsync, that call refuses an address it does not know.
func (s *stream) Copy(dst, src device.Ptr, n device.Size) error {
	if n > 0 && s.dev.bothPinned(dst, src, n) {
		switch capturing, err := s.capturing(); {
		case err != nil:
			return err
		case !capturing:
			return s.copyOnHost(dst, src, n)
		}
	}
	return s.transfer("cuMemcpyDtoDAsync", n, func() result { return s.dev.api.copyOnDevice(dst, src, n, s.id) })
}

func (s *stream) Fill(dst device.Ptr, value byte, n device.Size) error {
	return s.transfer("cuMemsetD8Async", n, func() result { return s.dev.api.fill(dst, value, n, s.id) })
}

func (s *stream) Wait(e device.Event) error {
	return s.dev.Do(func() error { return current{s.dev}.Wait(s, e) })
}

// Synchronize polls an event, since cuStreamSynchronize cannot be cancelled.
func (s *stream) Synchronize(ctx context.Context) error {
	e, err := s.dev.NewEvent()
	if err != nil {
		return err
	}
	if err = e.Record(s); err == nil {
		err = poll.Until(ctx, e.Done)
	}
	return errors.Join(err, e.Close())
}

func (s *stream) Close() error {
	if s == s.dev.defaultStream {
		return nil
	}
	return s.life.end(func() error {
		if !s.owned {
			return nil
		}
		return s.dev.call("cuStreamDestroy", func() result { return s.dev.api.streamDestroy(s.id) })
	})
}

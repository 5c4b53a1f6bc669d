package alloc

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// enqueue checks that the blocks are live, records that s uses them, and calls f.
// Pause and Close wait for it, because the blocks' memory must stay until f has reached the device.
func (s *Stream) enqueue(f func() error, blocks ...Block) error {
	call := s.enqueueing.Begin()
	defer s.enqueueing.End(call)
	for _, b := range blocks {
		if err := s.alloc.RecordStream(b, s); err != nil {
			return err
		}
	}
	return f()
}

// enqueueWithGo is enqueue for a copy of n bytes between Go memory and the start of b.
func (s *Stream) enqueueWithGo(b Block, n int, f func() error) error {
	if err := s.checkNotCapturing(); err != nil {
		return fmt.Errorf("%w; a graph can copy to and from pinned host memory only", err)
	}
	return s.enqueue(func() error {
		switch {
		case device.Size(n) > b.size:
			return errNoFit(device.Size(n), b)
		case b.onHost():
			return errOnHost(b)
		}
		return f()
	}, b)
}

func (b Block) onHost() bool { return b.block != nil && b.pool().alloc.isHost() }

func errOnHost(b Block) error {
	return fmt.Errorf("alloc: %w: %v is host memory; see Allocator.Bytes", ErrInvalid, b)
}

func errNoFit(n device.Size, b Block) error {
	return fmt.Errorf("alloc: %w: %d bytes do not fit in %v", ErrInvalid, n, b)
}

// Upload enqueues a copy of src to the start of dst. The caller may change src at once.
//
// Like the other copies, it checks the block and calls [Allocator.RecordStream] for it.
// On a stream that is being captured, Upload and Download return [ErrCapturing], and the capture goes on.
func (s *Stream) Upload(dst Block, src []byte) error {
	return s.enqueueWithGo(dst, len(src), func() error { return s.raw.Upload(dst.ptr, src) })
}

// Download waits for the work enqueued so far, then fills dst from the start of src. Like [Stream.Synchronize], it reports a collective that has failed.
func (s *Stream) Download(ctx context.Context, dst []byte, src Block) error {
	return s.awaited.Check(ctx, func() error {
		return s.enqueueWithGo(src, len(dst), func() error { return s.raw.Download(ctx, dst, src.ptr) })
	})
}

// Copy enqueues a copy of all of src to the start of dst. They must not overlap.
// Either may be pinned host memory.
func (s *Stream) Copy(dst, src Block) error {
	return s.enqueue(func() error {
		switch {
		case src.size > dst.size:
			return errNoFit(src.size, dst)
		case dst.ptr < src.ptr.Add(src.size) && src.ptr < dst.ptr.Add(src.size):
			return fmt.Errorf("alloc: %w: %v and %v overlap", ErrInvalid, dst, src)
		}
		return s.raw.Copy(dst.ptr, src.ptr, src.size)
	}, dst, src)
}

// Fill enqueues setting every byte of dst, which is device memory, to value.
func (s *Stream) Fill(dst Block, value byte) error {
	return s.enqueue(func() error {
		if dst.onHost() {
			return errOnHost(dst)
		}
		return s.raw.Fill(dst.ptr, value, dst.size)
	}, dst)
}

// Synchronize waits for the work enqueued so far. During a capture it is an error.
//
// A stream that has waited for a collective goes on if that fails, with wrong data. Synchronize
// then returns the failure, until the program has dealt with it; see [Stream.ClearFailure]. So do [Stream.Download] and
// [Allocator.Synchronize]. A wait through the driver, such as for an event of your own, cannot know of the failure.
func (s *Stream) Synchronize(ctx context.Context) error {
	if _, err := s.alloc.Resolve(s); err != nil {
		return err
	}
	if err := s.checkNotCapturing(); err != nil {
		return err
	}
	return s.awaited.Check(ctx, func() error { return s.raw.Synchronize(ctx) })
}

// ClearFailure says that the program has dealt with all the collectives that have failed so far, of those that the stream has waited for.
// For one group, Regroup and Shrink say that too. So do Close and Abort, if the program has been given the group's error before, or makes a new group afterwards.
func (s *Stream) ClearFailure() { s.awaited.ForgetFailures() }

package alloc

import (
	"context"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// touch checks that b is live and holds n bytes, and records that s uses it.
func (s *Stream) touch(b Block, n device.Size) error {
	if s == nil || s.raw == nil {
		return errNoStream
	}
	if n > b.size {
		return fmt.Errorf("alloc: %w: %d bytes do not fit in %v", ErrInvalid, n, b)
	}
	return s.heap.alloc.RecordStream(b, s)
}

// Upload enqueues a copy of src to the start of dst. The caller may change src at once.
//
// Like the other copies, it checks the block and calls [Allocator.RecordStream] for it.
func (s *Stream) Upload(dst Block, src []byte) error {
	if err := s.touch(dst, device.Size(len(src))); err != nil {
		return err
	}
	return s.raw.Upload(dst.ptr, src)
}

// Download waits for the work enqueued so far, then fills dst from the start of src.
func (s *Stream) Download(ctx context.Context, dst []byte, src Block) error {
	if err := s.touch(src, device.Size(len(dst))); err != nil {
		return err
	}
	return s.raw.Download(ctx, dst, src.ptr)
}

// Copy enqueues a copy of all of src to the start of dst. They must not overlap.
func (s *Stream) Copy(dst, src Block) error {
	if err := s.touch(dst, src.size); err != nil {
		return err
	}
	if err := s.touch(src, 0); err != nil {
		return err
	}
	if dst.ptr < src.ptr.Add(src.size) && src.ptr < dst.ptr.Add(src.size) {
		return fmt.Errorf("alloc: %w: %v and %v overlap", ErrInvalid, dst, src)
	}
	return s.raw.Copy(dst.ptr, src.ptr, src.size)
}

// Fill enqueues setting every byte of dst to value.
func (s *Stream) Fill(dst Block, value byte) error {
	if err := s.touch(dst, 0); err != nil {
		return err
	}
	return s.raw.Fill(dst.ptr, value, dst.size)
}

// Synchronize waits for the work enqueued so far.
func (s *Stream) Synchronize(ctx context.Context) error {
	if err := s.touch(Block{}, 0); err != nil {
		return err
	}
	return s.raw.Synchronize(ctx)
}

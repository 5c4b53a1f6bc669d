package ipc

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/alloc"
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/share"
)

// source turns a handle back into segments, and segments into descriptors. It has no state, so handles cost nothing.
type source struct {
	alloc *alloc.Allocator
	dev   device.Sharer
}

// find returns the segments that the handle was made for, or ErrStale.
func (s source) find(f handleFields) ([]alloc.Segment, error) {
	var segments []alloc.Segment
	var found device.Size
	for found < f.Size {
		seg, ok := s.segmentAt(device.Ptr(f.Start).Add(found))
		if !ok {
			return nil, ErrStale
		}
		segments = append(segments, seg)
		found += seg.Size
	}
	if found != f.Size || digestOf(segments) != f.Segments {
		return nil, ErrStale
	}
	return segments, nil
}

// segmentAt returns the segment of device memory that starts at p.
func (s source) segmentAt(p device.Ptr) (alloc.Segment, bool) {
	seg, _, ok := s.alloc.Lookup(p)
	return seg, ok && seg.Addr == p && seg.Pool != alloc.HostPoolName
}

// export returns a descriptor for each segment. If it succeeds, the caller closes them.
func (s source) export(segments []alloc.Segment) ([]device.Handle, error) {
	var batch []device.Handle
	for _, seg := range segments {
		h, err := s.dev.Export(seg.Addr, device.ByDescriptor)
		if err == nil {
			batch = append(batch, h)
		} else {
			err = fmt.Errorf("exporting %v: %w", seg, err)
		}
		// Nothing holds the segment, and the device exports whatever is at the address. The allocator forgets
		// a segment before it unmaps it, so if it still knows this one, the descriptor is for the right memory.
		if now, ok := s.segmentAt(seg.Addr); !ok || now.ID != seg.ID {
			err = ErrStale
		}
		if err != nil {
			return nil, errors.Join(err, share.Close(batch))
		}
	}
	return batch, nil
}

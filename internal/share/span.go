package share

import (
	"errors"
	"fmt"

	"github.com/segalloc/segalloc/device"
)

// Span is the adjacent segments under another device's block, as this device has them mapped. The zero Span has nothing to unmap.
type Span struct {
	dev          device.Device
	start        device.Ptr
	size, filled device.Size
	mappings     []device.Ptr
	reserver     device.SpanImporter // It is nil unless the mappings lie in addresses that were reserved for them.
}

// NewSpan returns a span for segments whose sizes add up to size. The device must be a [device.Sharer].
func NewSpan(dev device.Device, size device.Size) Span { return Span{dev: dev, size: size} }

// Start returns the address of the first segment.
func (s *Span) Start() device.Ptr { return s.start }

// Missing returns how many bytes are still to be imported.
func (s *Span) Missing() device.Size { return s.size - s.filled }

// Import maps the next segments. Their descriptors may be closed afterwards. Call Unmap in the end, even if Import has failed.
func (s *Span) Import(segments []device.Handle) error {
	for _, h := range segments {
		if h.Size <= 0 || h.Size > s.Missing() {
			return fmt.Errorf("%w: a segment of %v where %v are missing", device.ErrInvalid, h.Size, s.Missing())
		}
		if err := s.place(h); err != nil {
			return err
		}
		s.mappings = append(s.mappings, s.start.Add(s.filled))
		s.filled += h.Size
	}
	return nil
}

// place maps a segment after the earlier ones. A sole segment needs no reservation, so any Sharer can take it.
func (s *Span) place(h device.Handle) (err error) {
	if sharer, ok := s.dev.(device.Sharer); ok && h.Size == s.size {
		s.start, err = sharer.Import(h)
		return err
	}
	if s.reserver == nil {
		importer, ok := s.dev.(device.SpanImporter)
		if !ok {
			return fmt.Errorf("importing a block that spans pages: %w", errors.ErrUnsupported)
		}
		if s.start, err = importer.Reserve(s.size); err != nil {
			return err
		}
		s.reserver = importer
	}
	return s.reserver.ImportAt(s.start.Add(s.filled), h)
}

// Unmap gives back the mappings and their addresses. It goes on past errors, and another call tries only what has failed.
func (s *Span) Unmap() error {
	var errs []error
	var left []device.Ptr
	for _, p := range s.mappings {
		if err := s.dev.Unmap(p); err != nil {
			errs = append(errs, err)
			left = append(left, p)
		}
	}
	s.mappings = left
	if s.reserver != nil && len(left) == 0 {
		if err := s.reserver.Unreserve(s.start); err != nil {
			return err
		}
		s.reserver = nil
	}
	return errors.Join(errs...)
}

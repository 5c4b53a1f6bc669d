package session

import (
	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/ipc"
)

// Share returns a handle for the segments under the live block that holds p, and the block's offset in them.
func (s *Session) Share(p device.Ptr) (ipc.Handle, device.Size, error) {
	b := s.Lookup(p)
	if b.Size() == 0 {
		return "", 0, invalid("no live block holds %v", p)
	}
	return s.exporter.Export(b)
}

// Import maps another process's segments, and returns where they start.
func (s *Session) Import(h ipc.Handle) (device.Ptr, error) {
	ctx, cancel := s.withTimeout()
	defer cancel()
	m, err := ipc.Open(ctx, s.Memory.Device(), h)
	if err != nil {
		return 0, err
	}
	s.imports.put(m.Ptr(), m)
	return m.Ptr(), nil
}

// Unimport undoes Import. After an error, it can be called again.
func (s *Session) Unimport(p device.Ptr) error {
	m := s.imports.get(p)
	if m == nil {
		return invalid("no import starts at %v", p)
	}
	if err := m.Close(); err != nil {
		return err
	}
	s.imports.remove(p, m)
	return nil
}

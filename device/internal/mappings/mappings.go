// Package mappings keeps the books that every back end needs: what is mapped,
// and whether an argument is within it.
package mappings

import (
	"cmp"
	"fmt"

	"github.com/segalloc/segalloc/device"
	"github.com/segalloc/segalloc/internal/extent"
)

// StandIn describes a device that stands in for a GPU. It has a GPU's
// granularity and, by default, room for anything recorded on one.
func StandIn(backend, name string, ordinal int, capacity device.Size) (device.Info, error) {
	if ordinal < 0 || capacity < 0 {
		return device.Info{}, fmt.Errorf("%s: %w: ordinal %d or capacity %d is negative", backend, device.ErrInvalid, ordinal, capacity)
	}
	return device.Info{
		Backend: backend, Ordinal: ordinal, Name: name,
		Capacity: cmp.Or(capacity, 512*device.GiB), Granularity: 2 * device.MiB,
	}, nil
}

// Table records a device's mappings, each with a value of the back end's.
// The back end locks round it.
type Table[V any] struct {
	extent.Map[V]
	info device.Info
	used device.Size
}

// New returns an empty table for a device.
func New[V any](info device.Info) Table[V] { return Table[V]{Map: extent.New[V](), info: info} }

// Used returns the bytes mapped.
func (t *Table[V]) Used() device.Size { return t.used }

// Admit returns an error unless a mapping of this size is well formed and fits.
func (t *Table[V]) Admit(size device.Size) error {
	if size <= 0 || size%t.info.Granularity != 0 {
		return fmt.Errorf("%v: %w: %d bytes is not a positive multiple of %v", t.info, device.ErrInvalid, size, t.info.Granularity)
	}
	if left := t.info.Capacity - t.used; size > left {
		return fmt.Errorf("%v: %w: cannot map %v with %v left", t.info, device.ErrOutOfMemory, size, left)
	}
	return nil
}

// Add records a mapping.
func (t *Table[V]) Add(p device.Ptr, size device.Size, value V) {
	t.Put(p, size, value)
	t.used += size
}

// Remove forgets the mapping that starts at p and returns it.
func (t *Table[V]) Remove(p device.Ptr) (extent.Entry[V], error) {
	e, ok := t.Delete(p)
	if !ok {
		return e, fmt.Errorf("%v: %w: no mapping starts at %v", t.info, device.ErrInvalid, p)
	}
	t.used -= e.Size
	return e, nil
}

// Find returns the mapping that holds all n bytes at p. An empty range is valid anywhere.
func (t *Table[V]) Find(p device.Ptr, n device.Size) (extent.Entry[V], error) {
	e, ok := t.Covering(p, n)
	if !ok && n != 0 {
		return e, fmt.Errorf("%v: %w: %d bytes at %v are not inside one mapping", t.info, device.ErrInvalid, n, p)
	}
	return e, nil
}

// CheckCopy returns an error unless both ranges are mapped.
func (t *Table[V]) CheckCopy(dst, src device.Ptr, n device.Size) error {
	if _, err := t.Find(dst, n); err != nil {
		return err
	}
	_, err := t.Find(src, n)
	return err
}
